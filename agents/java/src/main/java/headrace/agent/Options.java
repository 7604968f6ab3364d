package headrace.agent;

import java.util.HashMap;
import java.util.Map;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/** An agent's checked options, and the Kafka clients that follow from them. */
record Options(
        String name,
        Map<String, Object> kafka,
        String agentId,
        Baseline baseline,
        double baselineExploration,
        long bufferBytes) {

    String topic(String kind) {
        return name + "." + kind;
    }

    KafkaConsumer<byte[], byte[]> consumer(Map<String, Object> overrides) {
        Map<String, Object> config = new HashMap<>(kafka);
        config.remove("group.id");
        config.remove("group.protocol");
        config.put("enable.auto.commit", false);
        config.put("allow.auto.create.topics", false);
        config.put("isolation.level", "read_committed");
        config.put("fetch.min.bytes", 1);
        config.putAll(overrides);
        return new KafkaConsumer<>(config, new ByteArrayDeserializer(), new ByteArrayDeserializer());
    }

    KafkaProducer<byte[], byte[]> producer() {
        Map<String, Object> config = new HashMap<>(kafka);
        config.remove("transactional.id");
        config.put("acks", "all");
        config.put("linger.ms", 0);
        config.put("partitioner.ignore.keys", false);
        config.remove("partitioner.class");
        config.putIfAbsent("max.block.ms", 5000);
        return new KafkaProducer<>(config, new ByteArraySerializer(), new ByteArraySerializer());
    }
}
