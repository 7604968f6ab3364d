package headrace.agent;

import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Future;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicBoolean;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.DescribeTopicsOptions;
import org.apache.kafka.clients.admin.TopicDescription;
import org.apache.kafka.common.Uuid;
import org.apache.kafka.common.errors.TimeoutException;
import org.apache.kafka.common.errors.UnknownTopicOrPartitionException;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** Follows the rollout and control topics on a thread of its own. */
final class Follower implements AutoCloseable {
    private static final Logger LOG = LoggerFactory.getLogger(Follower.class);
    private static final long RETRY_MILLIS = 250;
    private static final long CLOSE_MILLIS = 2000;
    private static final long IDENTIFY_NANOS = TimeUnit.SECONDS.toNanos(2);

    private final Options options;
    private final Admin admin;
    private final Selector selector;
    private final Thread thread = new Thread(this::run, "headrace-follower");
    private final CountDownLatch ready = new CountDownLatch(1);
    private volatile boolean stopped;
    private volatile boolean closed;
    private volatile String problem;

    Follower(Options options) {
        this.options = options;
        admin = Admin.create(options.kafka());
        selector = new Selector(options);
        problem = noAnswer();
        thread.setDaemon(true);
        thread.start();
    }

    void awaitPolicy(Duration timeout) {
        try {
            if (!ready.await(timeout.toNanos(), TimeUnit.NANOSECONDS)) {
                throw new UnavailableException(
                        "no policy for " + options.name() + " after " + timeout.toMillis() + " ms: " + problem);
            }
        } catch (InterruptedException error) {
            throw HeadraceException.interrupted(error);
        }
    }

    Serving serving() {
        return selector.serving();
    }

    /** Why it does not serve what the topics last said, or null. */
    String problem() {
        return problem;
    }

    private void run() {
        while (!stopped) {
            try {
                try {
                    follow(idOf(describe()));
                } catch (ExecutionException | RuntimeException | LinkageError | OutOfMemoryError error) {
                    // Whatever happens here, the agent goes on with the version it has.
                    report(explain(error));
                    Thread.sleep(RETRY_MILLIS);
                }
            } catch (InterruptedException closing) {
                break;
            }
        }
        Thread.interrupted();
        admin.close(Duration.ZERO);
        if (closed) {
            selector.close();
        }
    }

    /** Returns if the topics are made again: a consumer would keep its offset, and skip records or stall. */
    private void follow(Uuid topicId) throws InterruptedException {
        try (Tail rollouts = new Tail(options, "rollout", "Rollout");
                Tail controls = new Tail(options, "control", "Control");
                Versions versions = new Versions(options)) {
            selector.startOver();
            Future<Map<String, TopicDescription>> answer = describe();
            long askedAt = System.nanoTime();
            long settledAt = askedAt;
            AtomicBoolean news = new AtomicBoolean(true);
            while (!stopped) {
                rollouts.poll(Tail.POLL, record -> {
                    selector.offer(Rollout.of(record));
                    news.set(true);
                });
                controls.poll(Duration.ZERO, record -> {
                    selector.obey(record);
                    news.set(true);
                });
                if (news.getAndSet(false) || System.nanoTime() - settledAt > RETRY_MILLIS * 1_000_000) {
                    String fault = selector.settle(versions::fetch);
                    String unreadable = controls.unreadable() == null ? rollouts.unreadable() : controls.unreadable();
                    report(unreadable == null ? fault : unreadable);
                    settledAt = System.nanoTime();
                }
                if (answer.isDone() && System.nanoTime() - askedAt > IDENTIFY_NANOS) {
                    if (replaced(answer, topicId)) {
                        LOG.warn("the topics of {} were made again: following the new ones", options.name());
                        return;
                    }
                    answer = describe();
                    askedAt = System.nanoTime();
                }
            }
        }
    }

    private Future<Map<String, TopicDescription>> describe() {
        DescribeTopicsOptions patience = new DescribeTopicsOptions().timeoutMs((int) Tail.PATIENCE.toMillis());
        return admin.describeTopics(List.of(options.topic("rollout")), patience).allTopicNames();
    }

    private Uuid idOf(Future<Map<String, TopicDescription>> answer) throws ExecutionException, InterruptedException {
        return answer.get().get(options.topic("rollout")).topicId();
    }

    private boolean replaced(Future<Map<String, TopicDescription>> answer, Uuid known) throws InterruptedException {
        try {
            return !idOf(answer).equals(known);
        } catch (ExecutionException away) {
            return false;
        }
    }

    private String explain(Throwable error) {
        Throwable cause = error instanceof ExecutionException ? error.getCause() : error;
        if (cause instanceof UnknownTopicOrPartitionException) {
            return "there is no topic " + options.topic("rollout") + "; start the learner, or check the name";
        }
        return cause instanceof TimeoutException ? noAnswer() : HeadraceException.reason(cause);
    }

    private String noAnswer() {
        return "no answer from Kafka at " + options.kafka().get("bootstrap.servers");
    }

    private void report(String now) {
        if (serving() != null && now != null && !now.equals(problem) && !stopped) {
            LOG.error("keeping version {}: {}", serving().version(), now);
        }
        problem = now;
        if (serving() != null) {
            ready.countDown();
        }
    }

    /** If its thread is still waiting for Kafka, that closes the versions later. */
    @Override
    public void close() {
        closed = true;
        stop();
        if (!thread.isAlive()) {
            selector.close();
        }
    }

    /** Follows no further. What it has loaded still serves. */
    void stop() {
        stopped = true;
        if (ready.getCount() > 0) {
            thread.interrupt();
        }
        try {
            thread.join(CLOSE_MILLIS);
        } catch (InterruptedException error) {
            Thread.currentThread().interrupt();
        }
    }
}
