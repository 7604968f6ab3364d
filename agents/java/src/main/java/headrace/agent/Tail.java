package headrace.agent;

import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.function.Consumer;
import org.apache.avro.generic.GenericRecord;
import org.apache.kafka.clients.consumer.CloseOptions;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.TopicPartition;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** Follows a compacted topic of one partition. For one thread. */
final class Tail implements AutoCloseable {
    static final Duration PATIENCE = Duration.ofSeconds(5);
    static final Duration POLL = Duration.ofMillis(50);
    private static final Logger LOG = LoggerFactory.getLogger(Tail.class);

    private final KafkaConsumer<byte[], byte[]> consumer;
    private final TopicPartition partition;
    private final Wire wire;
    private boolean caughtUp;
    private String unreadable;

    Tail(Options options, String topic, String record) {
        wire = new Wire(record);
        partition = new TopicPartition(options.topic(topic), 0);
        consumer = options.consumer(Map.of("auto.offset.reset", "earliest"));
        consumer.assign(List.of(partition));
    }

    /** Hands over what has arrived. The first call reads to the topic's end, so nobody acts on an old record. */
    void poll(Duration wait, Consumer<GenericRecord> each) {
        if (caughtUp) {
            read(wait, each);
            return;
        }
        long end = consumer.endOffsets(List.of(partition), PATIENCE).get(partition);
        long deadline = System.nanoTime() + PATIENCE.toNanos();
        while (consumer.position(partition, PATIENCE) < end) {
            if (read(POLL, each)) {
                deadline = System.nanoTime() + PATIENCE.toNanos();
            } else if (System.nanoTime() - deadline > 0) {
                throw new UnavailableException("Kafka stopped answering while " + partition.topic() + " was read");
            }
        }
        caughtUp = true;
    }

    /** Why the newest record was skipped, or null. */
    String unreadable() {
        return unreadable;
    }

    private boolean read(Duration wait, Consumer<GenericRecord> each) {
        var messages = consumer.poll(wait);
        for (ConsumerRecord<byte[], byte[]> message : messages) {
            try {
                if (message.value() != null) {
                    each.accept(wire.decode(message.value()));
                    unreadable = null;
                }
            } catch (HeadraceException error) {
                String problem = "cannot read " + partition.topic() + ": " + error.getMessage();
                if (!problem.equals(unreadable)) {
                    LOG.error(problem);
                }
                unreadable = problem;
            }
        }
        return !messages.isEmpty();
    }

    @Override
    public void close() {
        consumer.close(CloseOptions.timeout(Duration.ZERO));
    }
}
