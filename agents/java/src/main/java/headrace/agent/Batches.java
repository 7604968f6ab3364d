package headrace.agent;

import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.function.BiConsumer;
import java.util.function.Function;
import org.apache.avro.generic.GenericData;
import org.apache.avro.generic.GenericRecord;
import org.apache.avro.generic.GenericRecordBuilder;

/** Steps as `TransitionBatch` messages. */
final class Batches {
    private static final Wire WIRE = new Wire("TransitionBatch");
    private static final int BATCH_BYTES = 900_000;

    private final Spaces spaces;
    private final byte[] producerId;
    private final String agent;
    private final int room;

    Batches(Spaces spaces, byte[] producerId, String agent) {
        this.spaces = spaces;
        this.producerId = producerId;
        this.agent = agent;
        room = BATCH_BYTES - 2 * spaces.observation().toString().getBytes(StandardCharsets.UTF_8).length;
    }

    static int maskBytes(Spaces spaces) {
        return (spaces.action().n() + 7) / 8;
    }

    /** How many steps like this one fit in a message. */
    int capacity(Step step) {
        return Math.max(1, room / step.bytes(spaces));
    }

    byte[] encode(List<Step> steps, long sequence) {
        int[] following = following(steps);
        List<Step> last = new ArrayList<>();
        ByteBuffer nextStep = Wire.buffer(4 * steps.size());
        for (int place = 0; place < following.length; place++) {
            nextStep.putInt(following[place]);
            if (following[place] < 0) {
                last.add(steps.get(place));
            }
        }
        boolean overridden = steps.stream().anyMatch(step -> !Arrays.equals(step.action(), step.applied()));
        return WIRE.encode(new GenericRecordBuilder(WIRE.schema)
                .set(
                        "producer_id",
                        new GenericData.Fixed(
                                WIRE.schema.getField("producer_id").schema(), producerId))
                .set("sequence", sequence)
                .set("agent", agent)
                .set("count", steps.size())
                .set("episode", column(steps, 8, (into, step) -> into.putLong(step.episode())))
                .set("index", column(steps, 8, (into, step) -> into.putLong(step.index())))
                .set("event_time", column(steps, 8, (into, step) -> into.putLong(step.eventTime())))
                .set(
                        "version",
                        column(
                                steps,
                                8,
                                (into, step) -> into.putLong(step.choice().version())))
                .set(
                        "rollout",
                        column(
                                steps,
                                8,
                                (into, step) -> into.putLong(step.choice().rollout())))
                .set("reward", column(steps, 8, (into, step) -> into.putDouble(step.reward())))
                .set(
                        "probability",
                        column(
                                steps,
                                4,
                                (into, step) ->
                                        into.putFloat((float) step.choice().probability())))
                .set(
                        "exploration",
                        column(
                                steps,
                                4,
                                (into, step) ->
                                        into.putFloat((float) step.choice().exploration())))
                .set(
                        "arm",
                        column(
                                steps,
                                1,
                                (into, step) ->
                                        into.put((byte) step.choice().arm().ordinal())))
                .set("terminated", column(steps, 1, (into, step) -> into.put((byte) (step.terminated() ? 1 : 0))))
                .set("truncated", column(steps, 1, (into, step) -> into.put((byte) (step.truncated() ? 1 : 0))))
                .set("observation", observations(steps, Step::observation))
                .set("next_observation", observations(last, Step::nextObservation))
                .set("next_step", nextStep.flip())
                .set("action", actions(steps, Step::action))
                .set("applied", overridden ? actions(steps, Step::applied) : null)
                .set("mask", masks(steps, Step::mask))
                .set("next_mask", masks(steps, Step::nextMask))
                .build());
    }

    /** For each step, the place of its episode's next one, or -1. Without it, observations would be sent twice. */
    private static int[] following(List<Step> steps) {
        int[] following = new int[steps.size()];
        Map<Long, Integer> later = new HashMap<>();
        for (int place = steps.size() - 1; place >= 0; place--) {
            Integer next = later.put(steps.get(place).episode(), place);
            following[place] =
                    next != null && steps.get(next).index() == steps.get(place).index() + 1 ? next : -1;
        }
        return following;
    }

    private List<GenericRecord> observations(List<Step> steps, Function<Step, byte[][]> field) {
        List<GenericRecord> tensors = new ArrayList<>();
        for (Space space : spaces.observation()) {
            int part = tensors.size();
            tensors.add(tensor(space, space.dtype(), steps, step -> field.apply(step)[part]));
        }
        return tensors;
    }

    private GenericRecord actions(List<Step> steps, Function<Step, byte[]> field) {
        return tensor(
                spaces.action(),
                spaces.action().discrete() ? "int32" : spaces.action().dtype(),
                steps,
                field);
    }

    private static GenericRecord tensor(Space space, String dtype, List<Step> steps, Function<Step, byte[]> field) {
        return new GenericRecordBuilder(WIRE.schema.getField("action").schema())
                .set("key", space.key())
                .set("dtype", dtype)
                .set("shape", space.shape())
                .set(
                        "data",
                        column(steps, field.apply(steps.get(0)).length, (into, step) -> into.put(field.apply(step))))
                .build();
    }

    private ByteBuffer masks(List<Step> steps, Function<Step, boolean[]> field) {
        if (steps.stream().allMatch(step -> field.apply(step) == null)) {
            return null;
        }
        return column(steps, maskBytes(spaces), (into, step) -> {
            byte[] bits = new byte[maskBytes(spaces)];
            boolean[] mask = field.apply(step);
            for (int index = 0; mask != null && index < mask.length; index++) {
                bits[index / 8] |= (byte) (mask[index] ? 1 << index % 8 : 0);
            }
            into.put(bits);
        });
    }

    private static ByteBuffer column(List<Step> steps, int width, BiConsumer<ByteBuffer, Step> put) {
        ByteBuffer column = Wire.buffer(width * steps.size());
        steps.forEach(step -> put.accept(column, step));
        return column.flip();
    }
}
