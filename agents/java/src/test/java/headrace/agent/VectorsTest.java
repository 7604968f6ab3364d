package headrace.agent;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.File;
import java.io.IOException;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HexFormat;
import java.util.List;
import java.util.Locale;
import java.util.PrimitiveIterator;
import java.util.zip.CRC32;
import org.apache.avro.Schema;
import org.apache.avro.generic.GenericDatumReader;
import org.apache.avro.generic.GenericRecord;
import org.apache.avro.io.DecoderFactory;
import org.junit.jupiter.api.Test;

/** Checks the agent against docs/wire-vectors.json. */
class VectorsTest {
    private static final ObjectMapper JSON = new ObjectMapper();
    private static final HexFormat HEX = HexFormat.of();

    private static JsonNode vectors(String section) throws IOException {
        JsonNode cases = JSON.readTree(new File(System.getProperty("vectors"))).get(section);
        assertFalse(cases.isEmpty());
        return cases;
    }

    private static GenericRecord parse(Schema schema, JsonNode fields) throws IOException {
        return new GenericDatumReader<GenericRecord>(schema)
                .read(null, DecoderFactory.get().jsonDecoder(schema, fields.toString()));
    }

    private static GenericRecord decode(String record, JsonNode hex) {
        return new Wire(record).decode(HEX.parseHex(hex.asText()));
    }

    private static Space space(JsonNode plain) {
        return JSON.convertValue(plain, Space.class);
    }

    private static double[] numbers(JsonNode array) {
        return JSON.convertValue(array, double[].class);
    }

    private static boolean[] flags(JsonNode array) {
        return JSON.convertValue(array, boolean[].class);
    }

    @Test
    void headers() throws IOException {
        for (var entry : vectors("headers").properties()) {
            assertEquals(entry.getValue().asText(), HEX.formatHex(new Wire(entry.getKey()).header));
        }
    }

    @Test
    void records() throws IOException {
        for (JsonNode vector : vectors("records")) {
            Wire wire = new Wire(vector.get("record").asText());
            GenericRecord fields = parse(wire.schema, vector.get("fields"));
            assertEquals(vector.get("hex").asText(), HEX.formatHex(wire.encode(fields)));
            assertEquals(
                    fields.toString(),
                    wire.decode(HEX.parseHex(vector.get("hex").asText())).toString());
        }
    }

    @Test
    void unreadable() throws IOException {
        for (JsonNode vector : vectors("unreadable_rollouts")) {
            assertThrows(HeadraceException.class, () -> decode("Rollout", vector.get("hex")), vector.toString());
        }
    }

    @Test
    void ids() throws IOException {
        for (JsonNode vector : vectors("ids")) {
            byte[] text = vector.get("id").asText().getBytes(UTF_8);
            assertEquals(
                    vector.get("episode").asLong(),
                    Wire.buffer(32).put(Wire.sha256(text)).getLong(0));
            CRC32 check = new CRC32();
            check.update(text);
            assertEquals(vector.get("decisions_partition").asLong(), check.getValue() % 16);
        }
    }

    @Test
    void arms() throws IOException {
        for (JsonNode vector : vectors("arms")) {
            Arm arm = Arm.draw(
                    vector.get("candidate").asLong(),
                    vector.get("share").asDouble(),
                    vector.get("episode").asLong(),
                    vector.get("segment").asLong());
            assertEquals(vector.get("arm").asText(), arm.name().toLowerCase(Locale.ROOT), vector.toString());
        }
    }

    @Test
    void orders() throws IOException {
        for (JsonNode vector : vectors("orders")) {
            Rollout run = Rollout.of(decode("Rollout", vector.get("rollout")))
                    .obeying(decode("Control", vector.get("control")));
            assertEquals(vector.get("live").asLong(), run.live().version());
            assertEquals(vector.get("proven").asBoolean(), run.proven());
            assertEquals(
                    vector.get("candidate").asLong(),
                    run.candidate() == null ? 0 : run.candidate().version());
        }
    }

    @Test
    void discreteExploration() throws IOException {
        for (JsonNode vector : vectors("discrete_exploration")) {
            Space space =
                    new Space("discrete", "int64", List.of(), vector.get("n").asInt(), List.of(), List.of(), null);
            PrimitiveIterator.OfDouble draws =
                    Arrays.stream(numbers(vector.get("draws"))).iterator();
            Action greedy = Action.ofIndex(vector.get("greedy").asInt());
            var explored = Exploration.explore(
                    space,
                    greedy,
                    flags(vector.get("mask")),
                    vector.get("level").asDouble(),
                    draws::nextDouble);
            assertEquals(vector.get("action").asInt(), explored.action().index());
            assertEquals(vector.get("probability").asDouble(), explored.probability(), 1e-12);
        }
    }

    @Test
    void boxExploration() throws IOException {
        for (JsonNode vector : vectors("box_exploration")) {
            PrimitiveIterator.OfDouble draws =
                    Arrays.stream(numbers(vector.get("draws"))).iterator();
            Action greedy = Action.ofValues(numbers(vector.get("greedy")));
            var explored = Exploration.explore(
                    space(vector.get("space")),
                    greedy,
                    null,
                    vector.get("level").asDouble(),
                    draws::nextDouble);
            assertArrayEquals(numbers(vector.get("action")), explored.action().values(), 1e-12);
            assertEquals(vector.get("probability").asDouble(Double.NaN), explored.probability(), 1e-9);
        }
    }

    @Test
    void batches() throws IOException {
        for (JsonNode vector : vectors("batches")) {
            Spaces spaces = JSON.convertValue(vector.get("spaces"), Spaces.class);
            List<Step> steps = new ArrayList<>();
            vector.get("steps").forEach(step -> steps.add(step(spaces, step)));
            Batches batches = new Batches(
                    spaces,
                    HEX.parseHex(vector.get("producer_id").asText()),
                    vector.get("agent").asText());
            assertEquals(
                    vector.get("hex").asText(),
                    HEX.formatHex(batches.encode(steps, vector.get("sequence").asLong())));
        }
    }

    @Test
    void aRegistrysFramingIsRefusedByName() {
        String message = assertThrows(
                        HeadraceException.class, () -> new Wire("Rollout").decode(new byte[] {0, 0, 0, 0, 1}))
                .getMessage();
        assertTrue(message.contains("starts with byte 0") && message.contains("single-object"), message);
    }

    private static Step step(Spaces spaces, JsonNode step) {
        Step.Choice choice = new Step.Choice(
                null,
                step.get("probability").asDouble(Double.NaN),
                step.get("version").asLong(),
                step.get("rollout").asLong(),
                step.get("exploration").asDouble(),
                Arm.valueOf(step.get("arm").asText().toUpperCase(Locale.ROOT)));
        JsonNode applied = step.hasNonNull("applied") ? step.get("applied") : step.get("action");
        return new Step(
                step.get("episode").asLong(),
                step.get("index").asLong(),
                step.get("event_time").asLong(),
                choice,
                action(spaces, step.get("action")),
                action(spaces, applied),
                step.get("reward").asDouble(),
                step.get("terminated").asBoolean(),
                step.get("truncated").asBoolean(),
                observation(spaces, step.get("observation")),
                observation(spaces, step.get("next_observation")),
                flags(step.get("mask")),
                flags(step.get("next_mask")));
    }

    private static byte[] action(Spaces spaces, JsonNode value) {
        return spaces.action()
                .packAction(value.isArray() ? Action.ofValues(numbers(value)) : Action.ofIndex(value.asInt()));
    }

    private static byte[][] observation(Spaces spaces, JsonNode value) {
        return spaces.observation().stream()
                .map(space -> space.packObservation(numbers(space.key() == null ? value : value.get(space.key()))))
                .toArray(byte[][]::new);
    }
}
