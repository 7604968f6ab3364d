package headrace.agent;

import java.io.ByteArrayOutputStream;
import java.nio.ByteBuffer;
import java.time.Duration;
import java.util.ArrayList;
import java.util.HexFormat;
import java.util.List;
import java.util.Map;
import org.apache.avro.generic.GenericRecord;
import org.apache.kafka.clients.consumer.CloseOptions;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.KafkaException;
import org.apache.kafka.common.TopicPartition;

/** Reads versions from the policies topic, joins their parts and checks them. For one thread. */
final class Versions implements AutoCloseable {
    private static final Wire WIRE = new Wire("PolicyVersion");
    private static final int MAX_PARTS = 1250;

    record Model(GenericRecord manifest, byte[] onnx) {}

    private final KafkaConsumer<byte[], byte[]> consumer;
    private final TopicPartition partition;

    Versions(Options options) {
        partition = new TopicPartition(options.topic("policies"), 0);
        // A fetch that waits at the topic's end would hold up the next seek.
        consumer = options.consumer(Map.of("auto.offset.reset", "none", "fetch.max.wait.ms", 10));
        consumer.assign(List.of(partition));
    }

    /** Throws `UnavailableException` if it may yet come, and `HeadraceException` if it never can. */
    Model fetch(Rollout.Ref ref) {
        List<GenericRecord> parts;
        try {
            parts = parts(ref);
        } catch (KafkaException error) {
            throw new UnavailableException(
                    "cannot read version " + ref.version() + ": " + HeadraceException.reason(error));
        }
        ByteArrayOutputStream joined = new ByteArrayOutputStream();
        parts.forEach(part -> joined.writeBytes(Wire.bytes((ByteBuffer) part.get("model"))));
        Model model = new Model(manifest(parts.get(0)), joined.toByteArray());
        if (!HexFormat.of()
                .formatHex(Wire.sha256(model.onnx()))
                .equals(model.manifest().get("sha256").toString())) {
            throw new HeadraceException("its hash differs from the manifest's");
        }
        return model;
    }

    private List<GenericRecord> parts(Rollout.Ref ref) {
        if (ref.offset() < 0) {
            throw new HeadraceException("it cannot be at offset " + ref.offset());
        }
        List<GenericRecord> parts = new ArrayList<>();
        long end = consumer.endOffsets(List.of(partition), Tail.PATIENCE).get(partition);
        long deadline = System.nanoTime() + Tail.PATIENCE.toNanos();
        consumer.seek(partition, ref.offset());
        while (consumer.position(partition, Tail.PATIENCE) < end && System.nanoTime() - deadline < 0) {
            for (ConsumerRecord<byte[], byte[]> message : consumer.poll(Tail.POLL)) {
                deadline = System.nanoTime() + Tail.PATIENCE.toNanos();
                if (message.value() != null && completes(parts, WIRE.decode(message.value()), ref)) {
                    return parts;
                }
            }
        }
        // A transaction's commit can reach the rollout topic a moment before it reaches this one.
        throw new UnavailableException("version " + ref.version() + " is not yet whole at offset " + ref.offset()
                + " of " + partition.topic());
    }

    private static boolean completes(List<GenericRecord> parts, GenericRecord part, Rollout.Ref ref) {
        if (Wire.whole(manifest(part), "version") != ref.version() || Wire.whole(part, "part") != parts.size()) {
            throw new HeadraceException(
                    "its part " + parts.size() + " is missing, from offset " + ref.offset() + " on");
        }
        parts.add(part);
        long count = Wire.whole(parts.get(0), "parts");
        if (count > MAX_PARTS) {
            throw new HeadraceException("it is above the limit of 1 GB");
        }
        return parts.size() >= count;
    }

    private static GenericRecord manifest(GenericRecord part) {
        return (GenericRecord) part.get("manifest");
    }

    @Override
    public void close() {
        consumer.close(CloseOptions.timeout(Duration.ZERO));
    }
}
