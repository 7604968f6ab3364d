package headrace.agent;

import java.util.Arrays;

/** One step, checked and packed. Masks may be null. */
record Step(
        long episode,
        long index,
        long eventTime,
        Choice choice,
        byte[] action,
        byte[] applied,
        double reward,
        boolean terminated,
        boolean truncated,
        byte[][] observation,
        byte[][] nextObservation,
        boolean[] mask,
        boolean[] nextMask) {

    private static final int SCALAR_BYTES = 64;

    /** How an action came about. The probability is NaN if unknown. */
    record Choice(Action action, double probability, long version, long rollout, double exploration, Arm arm) {}

    /** At least what it takes in a message. It is the same for every step of a loop. */
    int bytes(Spaces spaces) {
        int observed = Arrays.stream(observation).mapToInt(part -> part.length).sum();
        return SCALAR_BYTES + 2 * (observed + action.length + Batches.maskBytes(spaces));
    }
}
