package headrace.agent;

import java.util.Arrays;
import java.util.Map;
import java.util.Set;
import java.util.stream.IntStream;

/** Numbers in row-major order, or a Dict of those. It copies what it is given. */
public final class Observation {
    private final double[] values;
    private final Map<String, Observation> parts;

    private Observation(double[] values, Map<String, Observation> parts) {
        this.values = values;
        this.parts = parts;
    }

    /** A Discrete is one number, and a flag is 0 or 1. */
    public static Observation of(double... values) {
        return new Observation(values.clone(), Map.of());
    }

    public static Observation of(float[] values) {
        return new Observation(
                IntStream.range(0, values.length).mapToDouble(at -> values[at]).toArray(), Map.of());
    }

    /** Each byte counts from 0 to 255. */
    public static Observation ofPixels(byte[] pixels) {
        double[] values = new double[pixels.length];
        Arrays.setAll(values, at -> Byte.toUnsignedInt(pixels[at]));
        return new Observation(values, Map.of());
    }

    public static Observation of(Map<String, Observation> parts) {
        return new Observation(new double[0], Map.copyOf(parts));
    }

    /** None for a Dict. */
    public double[] values() {
        return values.clone();
    }

    /** None unless it is a Dict. */
    public Set<String> keys() {
        return parts.keySet();
    }

    public Observation get(String key) {
        if (!parts.containsKey(key)) {
            throw new IllegalArgumentException("key: expected one of " + keys() + ", got " + key);
        }
        return parts.get(key);
    }
}
