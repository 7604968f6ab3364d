package headrace.agent;

import java.util.List;
import java.util.Set;
import java.util.stream.Collectors;
import org.apache.avro.generic.GenericRecord;

/** A loop's observation, with one entry or one for each key of a Dict, and its action. */
public record Spaces(List<Space> observation, Space action) {
    static Spaces of(Object value) {
        GenericRecord record = (GenericRecord) value;
        return new Spaces(Wire.list(record, "observation", Space::of), Space.of(record.get("action")));
    }

    void requireSupported() {
        observation.forEach(Space::requireSupported);
        action.requireSupported();
    }

    /** Checks an observation, and gives the bytes of each part. */
    byte[][] pack(Observation given) {
        if (given == null) {
            throw new IllegalArgumentException("observation: expected one, got null");
        }
        Set<String> keys =
                observation.stream().map(Space::key).filter(key -> key != null).collect(Collectors.toSet());
        if (!given.keys().equals(keys)) {
            throw new IllegalArgumentException("observation: expected " + form(keys) + ", got " + form(given.keys()));
        }
        return observation.stream()
                .map(space -> space.packObservation((space.key() == null ? given : given.get(space.key())).values()))
                .toArray(byte[][]::new);
    }

    private static String form(Set<String> keys) {
        return keys.isEmpty()
                ? "plain values"
                : "a Dict of " + keys.stream().sorted().toList();
    }
}
