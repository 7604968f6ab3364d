package headrace.agent;

import java.nio.ByteBuffer;
import java.util.List;
import java.util.Objects;
import org.apache.avro.generic.GenericRecord;

/**
 * One array or choice.
 *
 * @param type box, discrete or multi_binary
 * @param n the number of choices, if discrete
 * @param low the bounds of a box action, row-major; otherwise empty
 * @param key its key in a Dict observation, or null
 */
public record Space(
        String type, String dtype, List<Integer> shape, int n, List<Double> low, List<Double> high, String key) {

    static Space of(Object value) {
        GenericRecord record = (GenericRecord) value;
        return new Space(
                record.get("type").toString(),
                record.get("dtype").toString(),
                Wire.list(record, "shape", Integer.class::cast),
                (int) Wire.whole(record, "n"),
                Wire.list(record, "low", Double.class::cast),
                Wire.list(record, "high", Double.class::cast),
                Objects.toString(record.get("key"), null));
    }

    public boolean discrete() {
        return type.equals("discrete");
    }

    /** How many values it has. */
    public int size() {
        int size = 1;
        for (int side : shape) {
            size *= side;
        }
        return size;
    }

    void requireSupported() {
        if (!List.of("box", "discrete", "multi_binary").contains(type)) {
            throw new HeadraceException("the Java agent does not support a space of type " + type);
        }
        Dtype.named(dtype);
    }

    /** Checks one part of an observation, and gives its little-endian bytes. */
    byte[] packObservation(double[] values) {
        String name = key == null ? "observation" : "observation[" + key + "]";
        if (values.length != size()) {
            throw new IllegalArgumentException(name + ": expected " + size() + " values, got " + values.length);
        }
        Dtype kind = Dtype.named(dtype);
        boolean box = type.equals("box");
        double least = box ? kind.least : 0;
        double most = box ? kind.most : discrete() ? n - 1 : 1;
        for (double value : values) {
            if (!(value >= least && value <= most) || kind.whole() && value != Math.rint(value)) {
                throw new IllegalArgumentException(name + ": expected " + (kind.whole() ? "whole " : "")
                        + "numbers from " + (long) least + " to " + (long) most + ", got " + value);
            }
        }
        return pack(kind, values);
    }

    byte[] packAction(Action action) {
        return discrete() ? Wire.buffer(4).putInt(action.index()).array() : pack(Dtype.named(dtype), action.values());
    }

    private static byte[] pack(Dtype kind, double[] values) {
        ByteBuffer bytes = Wire.buffer(values.length * kind.onnx.size);
        for (double value : values) {
            kind.put(bytes, value);
        }
        return bytes.array();
    }

    /** Whether it is an action of this space that `mask`, which may be null, allows. */
    boolean allows(Action action, boolean[] mask) {
        if (action == null || action.discrete() != discrete()) {
            return false;
        }
        if (discrete()) {
            return action.index() >= 0 && action.index() < n && (mask == null || mask[action.index()]);
        }
        Dtype kind = Dtype.named(dtype);
        double[] values = action.values();
        boolean within = values.length == size();
        for (int at = 0; within && at < values.length; at++) {
            double value = kind.round(values[at]);
            within = value >= kind.round(low.get(at)) && value <= kind.round(high.get(at));
        }
        return within;
    }

    String describeActions(boolean[] mask) {
        return discrete()
                ? "an index from 0 to " + (n - 1) + (mask == null ? "" : " that the mask allows")
                : "values from " + low + " to " + high;
    }

    /** A checked copy. At an episode's end nothing need be allowed. */
    boolean[] checkedMask(String field, boolean[] mask, boolean atEnd) {
        if (mask == null) {
            return null;
        }
        if (!discrete()) {
            throw new IllegalArgumentException(field + ": expected none, since only discrete actions have masks");
        }
        if (mask.length != n) {
            throw new IllegalArgumentException(field + ": expected " + n + " flags, got " + mask.length);
        }
        if (!atEnd && Exploration.allowed(n, mask).length == 0) {
            throw new IllegalArgumentException(field + ": expected at least one allowed action, got none");
        }
        return mask.clone();
    }
}
