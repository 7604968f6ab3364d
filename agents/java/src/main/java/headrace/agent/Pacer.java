package headrace.agent;

import java.time.Duration;
import org.apache.avro.generic.GenericRecord;
import org.apache.kafka.clients.producer.RecordMetadata;
import org.apache.kafka.common.errors.TimeoutException;

/** Holds a simulator to the learner's pace. Left alone it would spend its steps before any were learned from. */
public final class Pacer implements AutoCloseable {
    private final Agent agent;
    private final Tail statuses;
    private GenericRecord status;
    private long left;

    /** For one thread. */
    public Pacer(Agent agent) {
        this.agent = agent;
        statuses = new Tail(agent.options, "status", "Status");
    }

    /**
     * Call before each step. Returns once the learner wants it, which is mostly at once.
     *
     * @throws UnavailableException if it asks for none in time
     */
    public void await(Duration timeout) {
        long deadline = System.nanoTime() + timeout.toNanos();
        for (Duration wait = Duration.ZERO; left <= 0; wait = Tail.POLL) {
            String reason;
            try {
                agent.flush(Tail.POLL);
                statuses.poll(wait, record -> status = record);
                left = granted();
                reason = status == null
                        ? "it has not reported"
                        : status.get("reason").toString();
            } catch (UnavailableException | TimeoutException error) {
                reason = error.getMessage();
            }
            if (left <= 0 && System.nanoTime() - deadline > 0) {
                throw new UnavailableException("the learner has asked for no steps in " + timeout.toMillis() + " ms: "
                        + (statuses.unreadable() == null ? reason : statuses.unreadable()));
            }
        }
        left--;
    }

    private long granted() {
        if (status == null || status.get("state").toString().equals("stopped")) {
            return 0;
        }
        // A status from before this agent's last message was stored would grant the same steps again.
        RecordMetadata last = agent.sender.last();
        boolean current = last == null
                || Wire.list(status, "offsets", GenericRecord.class::cast).stream()
                        .anyMatch(next -> Wire.whole(next, "partition") == last.partition()
                                && Wire.whole(next, "offset") > last.offset());
        return current ? Wire.whole(status, "wanted") - Wire.whole(status, "stored") : 0;
    }

    @Override
    public void close() {
        statuses.close();
    }
}
