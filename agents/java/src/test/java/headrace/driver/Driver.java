package headrace.driver;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import headrace.agent.Action;
import headrace.agent.Agent;
import headrace.agent.Episode;
import headrace.agent.Observation;
import headrace.agent.Pacer;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.stream.IntStream;
import java.util.stream.Stream;

/** Lets the Python suite call the public API: a line of JSON in, and a line out. */
public final class Driver {
    private static final ObjectMapper JSON = new ObjectMapper();

    private Agent agent;
    private Episode episode;
    private List<Episode> held = List.of();

    private Driver() {}

    public static void main(String[] arguments) throws IOException {
        Driver driver = new Driver();
        BufferedReader lines = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String line = lines.readLine(); line != null; line = lines.readLine()) {
            Map<String, Object> answer = new HashMap<>();
            try {
                answer.put("result", driver.run(JSON.readTree(line)));
            } catch (RuntimeException error) {
                answer.put("error", error.getClass().getSimpleName() + ": " + error.getMessage());
            }
            System.out.write(JSON.writeValueAsBytes(answer));
            System.out.println();
        }
    }

    private Object run(JsonNode call) {
        Duration timeout = Duration.ofMillis((long) (1000 * call.path("seconds").asDouble(30)));
        switch (call.get("call").asText()) {
            case "start" -> agent = builder(call).timeout(timeout).start();
            case "flush" -> agent.flush(timeout);
            case "close" -> agent.close(timeout);
            case "episode" -> episode = agent.episode(observation(call.get("observation")));
            case "take" -> episode.take(
                    action(call.get("action")), call.path("probability").asDouble(Double.NaN), mask(call));
            case "applied" -> episode.applied(action(call.get("action")));
            case "observe" -> episode.observe(
                    observation(call.get("observation")),
                    call.path("reward").asDouble(),
                    call.path("terminated").asBoolean(),
                    call.path("truncated").asBoolean(),
                    mask(call));
            case "act" -> {
                Action action = episode.act(mask(call));
                return action.discrete() ? action.index() : action.values();
            }
            case "play_at_exit" -> Runtime.getRuntime().addShutdownHook(new Thread(() -> {
                play(call);
                agent.close();
            }));
            case "chooser" -> {
                return episode.version();
            }
            case "hold" -> held = Stream.generate(() -> agent.episode(observation(call.get("observation"))))
                    .limit(call.get("episodes").asInt())
                    .toList();
            case "advance" -> {
                for (Episode each : held) {
                    each.act();
                    each.observe(observation(call.get("observation")), 0, false, false);
                }
            }
            case "state" -> {
                return Map.of(
                        "version",
                        agent.version(),
                        "problem",
                        agent.problem().orElse(""),
                        "delivery",
                        agent.delivery());
            }
            case "threads" -> {
                return Thread.getAllStackTraces().keySet().stream()
                        .map(Thread::getName)
                        .toList();
            }
            case "pace" -> {
                try (Pacer pacer = new Pacer(agent)) {
                    pacer.await(timeout);
                }
            }
            case "play" -> {
                List<CompletableFuture<List<Long>>> players = IntStream.range(
                                0, call.path("threads").asInt(1))
                        .mapToObj(
                                each -> CompletableFuture.supplyAsync(() -> play(call), job -> new Thread(job).start()))
                        .toList();
                return players.stream()
                        .flatMap(player -> player.join().stream())
                        .toList();
            }
            default -> throw new AssertionError(call);
        }
        return null;
    }

    /** Gives the episodes' ids. Each step's reward is the index of the action that the caller was given. */
    private List<Long> play(JsonNode call) {
        List<Long> ids = new ArrayList<>();
        Observation seen = observation(call.get("observation"));
        while (ids.size() < call.get("episodes").asInt()) {
            Episode played = agent.episode(seen);
            while (!played.done()) {
                Action action = played.act(mask(call));
                played.observe(
                        seen,
                        action.discrete() ? action.index() : 0,
                        played.steps() + 1 == call.get("steps").asInt(),
                        false);
            }
            ids.add(played.id());
        }
        return ids;
    }

    private static Agent.Builder builder(JsonNode call) {
        Agent.Builder builder = Agent.builder(call.get("name").asText())
                .kafka(JSON.convertValue(call.get("kafka"), Map.class))
                .agentId("java")
                .seed(0);
        if (call.has("baseline")) {
            builder.baseline((seen, mask) -> action(call.get("baseline")));
        }
        return call.has("buffer") ? builder.bufferBytes(call.get("buffer").asLong()) : builder;
    }

    private static Observation observation(JsonNode value) {
        if (!value.isObject()) {
            return Observation.of(JSON.convertValue(value, double[].class));
        }
        Map<String, Observation> parts = new HashMap<>();
        value.properties().forEach(part -> parts.put(part.getKey(), observation(part.getValue())));
        return Observation.of(parts);
    }

    private static Action action(JsonNode value) {
        return value.isArray()
                ? Action.ofValues(JSON.convertValue(value, double[].class))
                : Action.ofIndex(value.asInt());
    }

    private static boolean[] mask(JsonNode call) {
        return call.hasNonNull("mask") ? JSON.convertValue(call.get("mask"), boolean[].class) : null;
    }
}
