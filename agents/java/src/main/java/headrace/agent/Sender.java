package headrace.agent;

import java.security.SecureRandom;
import java.time.Duration;
import java.util.List;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.TimeUnit;
import org.apache.avro.generic.GenericRecordBuilder;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;

/** Sends steps and heartbeats on a thread of its own. One message is in flight at a time, which keeps their order. */
final class Sender implements AutoCloseable {
    private static final Wire REPORT = new Wire("AgentReport");
    private static final long IDLE_MILLIS = 500;
    private static final long RETRY_MILLIS = 500;
    private static final long BEAT_NANOS = TimeUnit.SECONDS.toNanos(10);

    private final Options options;
    private final Outbox outbox;
    private final Follower follower;
    private final byte[] producerId = new byte[16];
    private final Batches batches;
    private final Thread thread = new Thread(this::run, "headrace-sender");
    private KafkaProducer<byte[], byte[]> producer;
    private long beatAt = System.nanoTime();
    private volatile boolean stopped;
    private volatile RecordMetadata last;

    Sender(Options options, Outbox outbox, Follower follower) {
        this.options = options;
        this.outbox = outbox;
        this.follower = follower;
        new SecureRandom().nextBytes(producerId);
        batches = new Batches(follower.serving().rollout().spaces(), producerId, options.agentId());
        producer = options.producer();
        thread.setDaemon(true);
        thread.start();
    }

    /** Where the last acknowledged message is, or null. */
    RecordMetadata last() {
        return last;
    }

    private void run() {
        try {
            for (long sequence = 0; !stopped; ) {
                beat();
                List<Step> steps = outbox.oldest(batches, IDLE_MILLIS);
                if (!steps.isEmpty()) {
                    deliver(batches.encode(steps, sequence++));
                    outbox.acknowledge(steps.size());
                }
            }
        } catch (InterruptedException closing) {
            // Only `close` interrupts, after the outbox has counted what is left.
        } finally {
            Thread.interrupted();
            discardProducer();
        }
    }

    /** A message is sent again unchanged, so the learner stores it once even if an earlier try arrived. */
    private void deliver(byte[] message) throws InterruptedException {
        while (true) {
            try {
                last = producer()
                        .send(new ProducerRecord<>(options.topic("transitions"), producerId, message))
                        .get();
                return;
            } catch (ExecutionException | RuntimeException error) {
                if (stopped) {
                    throw new InterruptedException();
                }
                outbox.failed(HeadraceException.reason(error));
                // Some errors leave a producer unusable for good.
                discardProducer();
                Thread.sleep(RETRY_MILLIS);
                beat();
            }
        }
    }

    private void beat() {
        if (System.nanoTime() - beatAt < 0) {
            return;
        }
        Serving serving = follower.serving();
        Delivery delivery = outbox.delivery();
        byte[] report = REPORT.encode(new GenericRecordBuilder(REPORT.schema)
                .set("agent", options.agentId())
                .set("version", serving.version())
                .set("rollout", serving.rollout().number())
                .set("problem", follower.problem())
                .set("waiting", delivery.waiting())
                .set("lost", delivery.lost())
                .set("environment_failures", 0L)
                .set("environment_problem", null)
                .build());
        try {
            producer().send(new ProducerRecord<>(options.topic("agents"), 0, null, report));
        } catch (RuntimeException error) {
            // Only the newest is of use, and a fault that matters shows when steps are sent.
        }
        beatAt = System.nanoTime() + BEAT_NANOS;
    }

    private KafkaProducer<byte[], byte[]> producer() {
        if (producer == null) {
            producer = options.producer();
        }
        return producer;
    }

    private void discardProducer() {
        KafkaProducer<byte[], byte[]> old = producer;
        producer = null;
        if (old != null) {
            old.close(Duration.ZERO);
        }
    }

    @Override
    public void close() {
        stopped = true;
        thread.interrupt();
    }
}
