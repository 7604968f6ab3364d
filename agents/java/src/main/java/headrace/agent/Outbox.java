package headrace.agent;

import java.time.Duration;
import java.util.ArrayDeque;
import java.util.List;
import java.util.Queue;
import java.util.concurrent.TimeUnit;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** Holds steps until Kafka has acknowledged them, and accounts for every one. */
final class Outbox {
    private static final Logger LOG = LoggerFactory.getLogger(Outbox.class);
    private static final long LINGER_MILLIS = 20;
    private static final long LOG_NANOS = TimeUnit.SECONDS.toNanos(10);
    // Roughly what a step's objects take beside their numbers.
    private static final int OVERHEAD_BYTES = 256;

    private final Spaces spaces;
    private final long limitBytes;
    private final Queue<Step> waiting = new ArrayDeque<>();
    private long acknowledged;
    private long lost;
    private long reported;
    private long loggedAt = System.nanoTime() - LOG_NANOS;
    private int flushes;
    private boolean sealed;
    private String problem;

    Outbox(Spaces spaces, long limitBytes) {
        this.spaces = spaces;
        this.limitBytes = limitBytes;
    }

    synchronized void add(Step step) {
        if (sealed) {
            throw new IllegalStateException("the agent is closed");
        }
        if ((waiting.size() + 1L) * (step.bytes(spaces) + OVERHEAD_BYTES) <= limitBytes) {
            waiting.add(step);
            if (waiting.size() == 1) {
                notifyAll();
            }
            return;
        }
        lost++;
        if (System.nanoTime() - loggedAt >= LOG_NANOS) {
            loggedAt = System.nanoTime();
            LOG.error("dropping new steps, {} so far: the buffer is full with {} unsent", lost, waiting.size());
        }
    }

    /** The oldest steps, which stay here until they are acknowledged. None if none came within `waitMillis`. */
    synchronized List<Step> oldest(Batches batches, long waitMillis) throws InterruptedException {
        if (waiting.isEmpty()) {
            wait(waitMillis);
        }
        if (waiting.isEmpty()) {
            return List.of();
        }
        int capacity = batches.capacity(waiting.peek());
        if (flushes == 0 && waiting.size() < capacity) {
            wait(LINGER_MILLIS);
        }
        return waiting.stream().limit(capacity).toList();
    }

    synchronized void acknowledge(int count) {
        for (int done = 0; done < count && waiting.poll() != null; done++) {
            acknowledged++;
        }
        problem = null;
        notifyAll();
    }

    synchronized void failed(String reason) {
        if (!reason.equals(problem)) {
            LOG.error("cannot send steps, and will keep trying: {}", reason);
        }
        problem = reason;
    }

    synchronized Delivery delivery() {
        return new Delivery(acknowledged, waiting.size(), lost);
    }

    synchronized void flush(Duration timeout) {
        if (!await(timeout)) {
            throw new UnavailableException(waiting.size() + " steps are not yet acknowledged, and are kept: " + why());
        }
        reportLoss("the buffer was full");
    }

    /** Takes no more steps. Those that Kafka has not acknowledged in time count as lost. */
    synchronized void close(Duration timeout) {
        sealed = true;
        String reason = "the buffer was full";
        try {
            if (!await(timeout)) {
                reason = "the agent closed before they were acknowledged: " + why();
            }
        } finally {
            lost += waiting.size();
            waiting.clear();
            notifyAll();
        }
        reportLoss(reason);
    }

    private boolean await(Duration timeout) {
        long goal = acknowledged + waiting.size();
        long deadline = System.nanoTime() + timeout.toNanos();
        flushes++;
        notifyAll();
        try {
            while (acknowledged < goal && !waiting.isEmpty() && deadline - System.nanoTime() > 0) {
                TimeUnit.NANOSECONDS.timedWait(this, deadline - System.nanoTime());
            }
        } catch (InterruptedException error) {
            throw HeadraceException.interrupted(error);
        } finally {
            flushes--;
        }
        return acknowledged >= goal;
    }

    private String why() {
        return problem == null ? "no answer from Kafka" : problem;
    }

    private void reportLoss(String reason) {
        if (lost > reported) {
            String message = (lost - reported) + " steps were lost: " + reason;
            reported = lost;
            LOG.error(message);
            throw new HeadraceException(message);
        }
    }
}
