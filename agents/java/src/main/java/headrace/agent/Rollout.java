package headrace.agent;

import java.util.Comparator;
import org.apache.avro.generic.GenericRecord;

/** What agents should run. `candidate` may be null. */
record Rollout(
        long epoch,
        long number,
        Spaces spaces,
        Ref live,
        boolean proven,
        Ref candidate,
        double share,
        double exploration,
        long segmentSteps,
        long control) {

    static final Comparator<Rollout> RANK =
            Comparator.comparingLong(Rollout::epoch).thenComparingLong(Rollout::number);

    /** A version, and the offset of its first part. */
    record Ref(long version, long offset) {
        static Ref of(Object value) {
            return value instanceof GenericRecord ref
                    ? new Ref(Wire.whole(ref, "version"), Wire.whole(ref, "offset"))
                    : null;
        }
    }

    static Rollout of(GenericRecord record) {
        return new Rollout(
                Wire.whole(record, "epoch"),
                Wire.whole(record, "number"),
                Spaces.of(record.get("spaces")),
                Ref.of(record.get("live")),
                (Boolean) record.get("proven"),
                Ref.of(record.get("candidate")),
                (Double) record.get("candidate_share"),
                (Double) record.get("exploration"),
                Wire.whole(record, "segment_steps"),
                Wire.whole(record, "control"));
    }

    /** An operator's order, if there is one, holds by itself until a rollout record has taken it in. */
    Rollout obeying(GenericRecord order) {
        Ref ordered = order == null ? null : Ref.of(order.get("live"));
        boolean holds = ordered != null && ((Boolean) order.get("paused") || Wire.whole(order, "number") > control);
        return holds ? only(ordered, (Boolean) order.get("proven")) : this;
    }

    /** With this live version, and no candidate. */
    Rollout only(Ref version, boolean isProven) {
        return new Rollout(epoch, number, spaces, version, isProven, null, 0, exploration, segmentSteps, control);
    }

    void requireSound() {
        spaces.requireSupported();
        if (!(exploration >= 0 && exploration <= 1 && share >= 0 && share <= Arm.MAX_SHARE && segmentSteps > 0)) {
            throw new HeadraceException("rollout " + number + " is out of range: exploration " + exploration
                    + ", candidate_share " + share + ", segment_steps " + segmentSteps);
        }
    }
}
