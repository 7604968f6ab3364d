package headrace.agent;

import java.lang.management.ManagementFactory;
import java.time.Duration;
import java.util.HashMap;
import java.util.Map;
import java.util.Objects;
import java.util.Optional;
import java.util.Properties;
import java.util.Random;
import java.util.concurrent.atomic.AtomicBoolean;
import org.apache.kafka.common.KafkaException;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** Acts on a loop's live policy in this process, and publishes each step in the background. Threads share one. */
public final class Agent implements AutoCloseable {
    private static final Logger LOG = LoggerFactory.getLogger(Agent.class);
    private static final Duration CLOSE_TIMEOUT = Duration.ofSeconds(10);

    final Options options;
    final Random random;
    final Outbox outbox;
    final Sender sender;
    private final Follower follower;
    private final AtomicBoolean closed = new AtomicBoolean();
    private final Thread atExit = new Thread(this::flushAtExit, "headrace-exit");

    private Agent(Options options, Random random, Duration timeout) {
        this.options = options;
        this.random = random;
        follower = new Follower(options);
        try {
            follower.awaitPolicy(timeout);
            outbox = new Outbox(spaces(), options.bufferBytes());
            sender = new Sender(options, outbox, follower);
        } catch (RuntimeException error) {
            follower.close();
            throw error;
        }
        Runtime.getRuntime().addShutdownHook(atExit);
    }

    /** `name` is the loop's. */
    public static Builder builder(String name) {
        return new Builder(name);
    }

    public Episode episode(Observation observation) {
        return new Episode(this, observation);
    }

    public Spaces spaces() {
        return follower.serving().rollout().spaces();
    }

    /** The live version, or 0 for your own rule. */
    public long version() {
        return follower.serving().version();
    }

    public double exploration() {
        return follower.serving().exploration();
    }

    /** Why it does not serve what the learner or an operator last asked for. */
    public Optional<String> problem() {
        return Optional.ofNullable(follower.problem());
    }

    public Delivery delivery() {
        return outbox.delivery();
    }

    /**
     * Returns once Kafka has acknowledged every step so far.
     *
     * @throws UnavailableException if it has not in time. The steps are kept, and sent later
     * @throws HeadraceException if steps were lost since the last call
     */
    public void flush(Duration timeout) {
        outbox.flush(timeout);
    }

    /** {@link #close(Duration)} with 10 seconds. */
    @Override
    public void close() {
        close(CLOSE_TIMEOUT);
    }

    /**
     * Flushes, and stops.
     *
     * @throws HeadraceException if steps were lost since the last flush, or are still not acknowledged
     */
    public void close(Duration timeout) {
        if (closed.getAndSet(true)) {
            return;
        }
        try {
            outbox.close(timeout);
        } finally {
            sender.close();
            follower.close();
            try {
                Runtime.getRuntime().removeShutdownHook(atExit);
            } catch (IllegalStateException exiting) {
                // The application closes it from a hook of its own.
            }
        }
    }

    Serving serving() {
        if (closed.get()) {
            throw new IllegalStateException("the agent is closed");
        }
        return follower.serving();
    }

    /** It does not close, since the application may still be serving its last requests. */
    private void flushAtExit() {
        // A version that is loading as the process ends could crash it.
        follower.stop();
        try {
            flush(CLOSE_TIMEOUT);
        } catch (HeadraceException error) {
            LOG.error(
                    "exiting, which loses {} steps that Kafka has not acknowledged",
                    delivery().waiting());
        }
    }

    /** Every option has a default. */
    public static final class Builder {
        private final String name;
        private final Map<String, Object> kafka = new HashMap<>(Map.of("bootstrap.servers", "localhost:9092"));
        private String agentId;
        private Duration timeout = Duration.ofSeconds(30);
        private Long seed;
        private Baseline baseline;
        private double baselineExploration;
        private long bufferBytes = 64L << 20;

        private Builder(String name) {
            boolean valid = name != null && name.matches("[A-Za-z0-9][A-Za-z0-9._-]{0,199}");
            require(valid, "name", "1 to 200 letters, digits, '.', '_' or '-', starting with a letter or digit", name);
            this.name = name;
        }

        public Builder bootstrapServers(String servers) {
            return kafka(Map.of("bootstrap.servers", servers));
        }

        /** Properties for every Kafka client that the agent makes, such as those for TLS and SASL. */
        public Builder kafka(Map<?, ?> properties) {
            if (properties instanceof Properties layered) {
                layered.stringPropertyNames().forEach(key -> kafka.put(key, layered.getProperty(key)));
            }
            properties.forEach((key, value) -> kafka.put(key.toString(), value));
            return this;
        }

        /** Names the agent in its steps. By default, the process id and the host's name. */
        public Builder agentId(String id) {
            require(
                    id != null && id.matches("[^\\p{C}\\p{Zl}\\p{Zp}]{1,200}"),
                    "agentId",
                    "1 to 200 printable characters",
                    id);
            agentId = id;
            return this;
        }

        /** How long `start` waits for a first policy. */
        public Builder timeout(Duration timeout) {
            require(timeout != null && !timeout.isNegative(), "timeout", "0 or more", timeout);
            this.timeout = timeout;
            return this;
        }

        /** Seeds exploration. */
        public Builder seed(long seed) {
            this.seed = seed;
            return this;
        }

        /** Your own rule, which acts until a version has beaten it, and explores at most 0.05 meanwhile. */
        public Builder baseline(Baseline rule) {
            return baseline(rule, 0.05);
        }

        public Builder baseline(Baseline rule, double exploration) {
            require(rule != null, "baseline", "a rule", null);
            require(exploration >= 0 && exploration <= 1, "exploration", "a number from 0 to 1", exploration);
            baseline = rule;
            baselineExploration = exploration;
            return this;
        }

        /** About how much memory steps may take while they wait for Kafka. */
        public Builder bufferBytes(long bytes) {
            require(bytes >= 1 << 20, "bufferBytes", "at least 1 MiB", bytes);
            bufferBytes = bytes;
            return this;
        }

        /**
         * Returns once the agent has a policy.
         *
         * @throws UnavailableException with the reason, if it has none in time
         */
        public Agent start() {
            String id = Objects.requireNonNullElseGet(
                    agentId, () -> ManagementFactory.getRuntimeMXBean().getName());
            Options options = new Options(name, new HashMap<>(kafka), id, baseline, baselineExploration, bufferBytes);
            try {
                return new Agent(options, seed == null ? new Random() : new Random(seed), timeout);
            } catch (KafkaException error) {
                throw new HeadraceException("Kafka's client cannot start: " + HeadraceException.reason(error), error);
            }
        }

        private static void require(boolean valid, String field, String expected, Object got) {
            if (!valid) {
                throw new IllegalArgumentException(field + ": expected " + expected + ", got " + got);
            }
        }
    }
}
