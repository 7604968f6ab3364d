package headrace.agent;

import java.util.function.DoubleSupplier;
import java.util.stream.IntStream;

/** Random departures from the greedy action, each with the probability that off-policy estimates need. */
final class Exploration {
    private static final double MAX_DENSITY = 1e38;

    /** The probability is NaN if unknown. */
    record Explored(Action action, double probability) {}

    private Exploration() {}

    /** `random` is uniform from 0 to below 1. */
    static Explored explore(Space space, Action greedy, boolean[] mask, double level, DoubleSupplier random) {
        return space.discrete()
                ? epsilonGreedy(greedy.index(), allowed(space.n(), mask), level, random)
                : boundedNoise(space, greedy.values(), level, random);
    }

    static int[] allowed(int choices, boolean[] mask) {
        return IntStream.range(0, choices)
                .filter(index -> mask == null || mask[index])
                .toArray();
    }

    private static Explored epsilonGreedy(int greedy, int[] allowed, double level, DoubleSupplier random) {
        int index = random.getAsDouble() < level ? allowed[(int) (random.getAsDouble() * allowed.length)] : greedy;
        return new Explored(Action.ofIndex(index), level / allowed.length + (index == greedy ? 1 - level : 0));
    }

    private static Explored boundedNoise(Space space, double[] values, double level, DoubleSupplier random) {
        Dtype kind = Dtype.named(space.dtype());
        double density = level > 0 ? 1 : Double.NaN;
        for (int at = 0; at < values.length; at++) {
            double low = space.low().get(at);
            double high = space.high().get(at);
            // Halved first, since the width of a finite range can be infinite.
            double middle = low / 2 + high / 2;
            double radius = high / 2 - low / 2;
            if (level > 0 && radius > 0) {
                double unit = (values[at] - middle) / radius;
                double from = Math.max(-1, unit - 2 * level);
                double to = Math.min(1, unit + 2 * level);
                values[at] = within(kind, middle + radius * (from + (to - from) * random.getAsDouble()), low, high);
                density *= to > from ? 2 / (to - from) : Double.POSITIVE_INFINITY;
            }
            values[at] = kind.round(values[at]);
        }
        return new Explored(Action.ofValues(values), density < MAX_DENSITY ? density : Double.NaN);
    }

    /** Rounding to float32 can cross a bound that float32 does not hold. */
    private static double within(Dtype kind, double value, double low, double high) {
        double near = kind.round(Math.min(Math.max(value, low), high));
        return near < low ? Math.nextUp((float) near) : near > high ? Math.nextDown((float) near) : near;
    }
}
