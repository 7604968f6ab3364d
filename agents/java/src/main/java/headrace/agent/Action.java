package headrace.agent;

import java.util.Arrays;

/** One of a discrete space's choices, or a box's values in row-major order. */
public final class Action {
    private final int index;
    private final double[] values;

    private Action(int index, double[] values) {
        this.index = index;
        this.values = values;
    }

    public static Action ofIndex(int index) {
        return new Action(index, null);
    }

    public static Action ofValues(double... values) {
        return new Action(0, values.clone());
    }

    public boolean discrete() {
        return values == null;
    }

    public int index() {
        if (!discrete()) {
            throw new IllegalStateException("a box action has no index; call values()");
        }
        return index;
    }

    public double[] values() {
        if (discrete()) {
            throw new IllegalStateException("a discrete action has no values; call index()");
        }
        return values.clone();
    }

    @Override
    public boolean equals(Object other) {
        return other instanceof Action action && index == action.index && Arrays.equals(values, action.values);
    }

    @Override
    public int hashCode() {
        return index + Arrays.hashCode(values);
    }

    @Override
    public String toString() {
        return discrete() ? Integer.toString(index) : Arrays.toString(values);
    }
}
