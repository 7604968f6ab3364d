package headrace.agent;

import java.io.IOException;
import java.io.InputStream;
import java.io.UncheckedIOException;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.security.MessageDigest;
import java.security.NoSuchAlgorithmException;
import java.util.Arrays;
import java.util.HexFormat;
import java.util.List;
import java.util.function.Function;
import org.apache.avro.Schema;
import org.apache.avro.SchemaNormalization;
import org.apache.avro.generic.GenericData;
import org.apache.avro.generic.GenericDatumReader;
import org.apache.avro.generic.GenericRecord;
import org.apache.avro.io.BinaryDecoder;
import org.apache.avro.io.DecoderFactory;
import org.apache.avro.message.BinaryMessageEncoder;

/** One kind of record, in Avro single-object encoding. */
final class Wire {
    private static final int HEADER_BYTES = 10;

    final Schema schema;
    final byte[] header;
    private final BinaryMessageEncoder<GenericRecord> encoder;
    private final GenericDatumReader<GenericRecord> reader;

    Wire(String name) {
        try (InputStream text = Wire.class.getResourceAsStream("/headrace/avro/" + name + ".avsc")) {
            schema = new Schema.Parser().parse(text);
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
        long fingerprint = SchemaNormalization.parsingFingerprint64(schema);
        header = buffer(HEADER_BYTES)
                .put((byte) 0xc3)
                .put((byte) 1)
                .putLong(fingerprint)
                .array();
        encoder = new BinaryMessageEncoder<>(GenericData.get(), schema);
        reader = new GenericDatumReader<>(schema);
    }

    byte[] encode(GenericRecord record) {
        try {
            return bytes(encoder.encode(record));
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }

    GenericRecord decode(byte[] message) {
        requireHeader(message);
        BinaryDecoder body =
                DecoderFactory.get().binaryDecoder(message, HEADER_BYTES, message.length - HEADER_BYTES, null);
        try {
            GenericRecord record = reader.read(null, body);
            if (!body.isEnd()) {
                throw new IOException("bytes follow the record");
            }
            return record;
        } catch (IOException | RuntimeException error) {
            throw new HeadraceException("damaged " + schema.getName() + ": " + error, error);
        }
    }

    private void requireHeader(byte[] message) {
        if (message.length > 0 && message[0] == 0) {
            throw new HeadraceException("the record starts with byte 0, as in a schema registry's framing, and the "
                    + "Java agent reads only Avro single-object encoding; run the loop without a registry");
        }
        if (message.length < HEADER_BYTES || !Arrays.equals(message, 0, 2, header, 0, 2)) {
            throw new HeadraceException("not Avro single-object encoding: expected c301 and a fingerprint first");
        }
        if (!Arrays.equals(message, 0, HEADER_BYTES, header, 0, HEADER_BYTES)) {
            throw new HeadraceException(
                    "unknown schema fingerprint " + HexFormat.of().formatHex(message, 2, HEADER_BYTES) + ": expected "
                            + schema.getName() + "; build the agent from the learner's release");
        }
    }

    static ByteBuffer buffer(int bytes) {
        return ByteBuffer.allocate(bytes).order(ByteOrder.LITTLE_ENDIAN);
    }

    static byte[] bytes(ByteBuffer view) {
        byte[] copy = new byte[view.remaining()];
        view.duplicate().get(copy);
        return copy;
    }

    static byte[] sha256(byte[] data) {
        try {
            return MessageDigest.getInstance("SHA-256").digest(data);
        } catch (NoSuchAlgorithmException error) {
            throw new IllegalStateException(error);
        }
    }

    static long whole(GenericRecord record, String field) {
        return ((Number) record.get(field)).longValue();
    }

    static <T> List<T> list(GenericRecord record, String field, Function<Object, T> convert) {
        return ((List<?>) record.get(field)).stream().map(convert).toList();
    }
}
