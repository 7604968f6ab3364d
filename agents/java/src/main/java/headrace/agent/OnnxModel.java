package headrace.agent;

import static headrace.agent.Protobuf.nested;
import static headrace.agent.Protobuf.varint;
import static java.nio.charset.StandardCharsets.UTF_8;

import headrace.agent.Protobuf.Field;
import java.io.ByteArrayOutputStream;
import java.nio.ByteBuffer;
import java.util.List;
import java.util.Map;

/** What is done to a model's bytes before ONNX Runtime sees them. The numbers are those of onnx.proto. */
final class OnnxModel {
    private static final int MODEL_GRAPH = 7;
    private static final int GRAPH_INITIALIZER = 5;
    private static final int GRAPH_INPUT = 11;
    private static final int NODE_OP_TYPE = 4;
    private static final int NODE_DOMAIN = 7;
    private static final int TENSOR_NAME = 8;
    private static final int TENSOR_EXTERNAL_DATA = 13;
    private static final int TENSOR_DATA_LOCATION = 14;
    private static final int BOOL = 9;
    private static final int MAX_DEPTH = 100;
    // Every field through which a node or a tensor can be reached.
    private static final Map<String, Map<Integer, String>> CHILDREN = Map.of(
            "model", Map.of(MODEL_GRAPH, "graph", 20, "training", 25, "function"),
            "training", Map.of(1, "graph", 2, "graph"),
            "function", Map.of(7, "node", 11, "attribute"),
            "graph", Map.of(1, "node", GRAPH_INITIALIZER, "tensor", 15, "sparse"),
            "node", Map.of(5, "attribute"),
            "attribute", Map.of(5, "tensor", 6, "graph", 10, "tensor", 11, "graph", 22, "sparse", 23, "sparse"),
            "sparse", Map.of(1, "tensor", 2, "tensor"),
            "tensor", Map.of());

    private OnnxModel() {}

    /** Checks that it can do nothing but compute. The standard operators do no I/O, and only Loop can run for ever. */
    static void screen(byte[] model) {
        screen("model", Protobuf.fields(ByteBuffer.wrap(model)), 0);
    }

    private static void screen(String kind, List<Field> fields, int depth) {
        if (depth > MAX_DEPTH) {
            throw new HeadraceException("its graphs are nested too deeply");
        }
        for (Field field : fields) {
            int number = field.number();
            if (kind.equals("tensor")
                    && (number == TENSOR_EXTERNAL_DATA || number == TENSOR_DATA_LOCATION && field.value() != 0)) {
                throw new HeadraceException("a tensor reads an outside file");
            }
            if (kind.equals("node") && number == NODE_OP_TYPE && field.text().equals("Loop")) {
                throw new HeadraceException("the operator Loop is not allowed");
            }
            if (kind.equals("node")
                    && number == NODE_DOMAIN
                    && !List.of("", "ai.onnx").contains(field.text())) {
                throw new HeadraceException("operators of " + field.text() + " are not allowed");
            }
            if (CHILDREN.get(kind).containsKey(number)) {
                screen(CHILDREN.get(kind).get(number), field.fields(), depth + 1);
            }
        }
    }

    /** Replaces a constant `mask` with an input. The Java API cannot override an initializer. */
    static byte[] withMaskInput(byte[] model, int choices) {
        ByteArrayOutputStream edited = new ByteArrayOutputStream(model.length);
        for (Field field : Protobuf.fields(ByteBuffer.wrap(model))) {
            if (field.number() == MODEL_GRAPH) {
                edited.writeBytes(nested(
                        MODEL_GRAPH,
                        field.fields().stream()
                                .map(entry -> isMask(entry) ? maskInput(choices) : Wire.bytes(entry.whole()))
                                .toArray(byte[][]::new)));
            } else {
                edited.writeBytes(Wire.bytes(field.whole()));
            }
        }
        return edited.toByteArray();
    }

    private static boolean isMask(Field entry) {
        return entry.number() == GRAPH_INITIALIZER
                && entry.fields().stream()
                        .anyMatch(field ->
                                field.number() == TENSOR_NAME && field.text().equals("mask"));
    }

    private static byte[] maskInput(int choices) {
        byte[] shape = nested(2, nested(1, nested(2, "masks".getBytes(UTF_8))), nested(1, varint(1, choices)));
        return nested(GRAPH_INPUT, nested(1, "mask".getBytes(UTF_8)), nested(2, nested(1, varint(1, BOOL), shape)));
    }
}
