package headrace.agent;

import java.io.ByteArrayOutputStream;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.List;

/** As much of Protocol Buffers as it takes to look into an ONNX model. ONNX has no library for Java. */
final class Protobuf {
    /** `whole` has the tag too. `value` is a varint's, or else 0. */
    record Field(int number, long value, ByteBuffer content, ByteBuffer whole) {
        String text() {
            return new String(Wire.bytes(content), StandardCharsets.UTF_8);
        }

        List<Field> fields() {
            return Protobuf.fields(content);
        }
    }

    private Protobuf() {}

    static List<Field> fields(ByteBuffer message) {
        ByteBuffer rest = message.slice();
        List<Field> fields = new ArrayList<>();
        while (rest.hasRemaining()) {
            int start = rest.position();
            long tag = readVarint(rest);
            int type = (int) tag & 7;
            long value = type == 0 ? readVarint(rest) : 0;
            long length = type == 0 ? 0 : type == 1 ? 8 : type == 5 ? 4 : type == 2 ? readVarint(rest) : -1;
            if (tag >>> 32 != 0 || length < 0 || length > rest.remaining()) {
                throw notAModel();
            }
            ByteBuffer content = rest.slice(rest.position(), (int) length);
            rest.position(rest.position() + (int) length);
            fields.add(new Field((int) (tag >>> 3), value, content, rest.slice(start, rest.position() - start)));
        }
        return fields;
    }

    /** A field that holds a message or a string. */
    static byte[] nested(int number, byte[]... pieces) {
        ByteArrayOutputStream field = new ByteArrayOutputStream();
        writeVarint(field, number << 3 | 2);
        writeVarint(
                field, List.of(pieces).stream().mapToInt(piece -> piece.length).sum());
        List.of(pieces).forEach(field::writeBytes);
        return field.toByteArray();
    }

    static byte[] varint(int number, int value) {
        ByteArrayOutputStream field = new ByteArrayOutputStream();
        writeVarint(field, number << 3);
        writeVarint(field, value);
        return field.toByteArray();
    }

    private static long readVarint(ByteBuffer from) {
        long value = 0;
        for (int shift = 0; shift < 64 && from.hasRemaining(); shift += 7) {
            byte next = from.get();
            value |= (next & 0x7fL) << shift;
            if (next >= 0) {
                return value;
            }
        }
        throw notAModel();
    }

    private static void writeVarint(ByteArrayOutputStream into, int value) {
        for (; value >= 0x80; value >>>= 7) {
            into.write(value | 0x80);
        }
        into.write(value);
    }

    private static HeadraceException notAModel() {
        return new HeadraceException("it is not an ONNX model");
    }
}
