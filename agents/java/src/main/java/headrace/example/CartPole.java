package headrace.example;

import headrace.agent.Agent;
import headrace.agent.Episode;
import headrace.agent.HeadraceException;
import headrace.agent.Observation;
import headrace.agent.Pacer;
import java.io.IOException;
import java.io.Reader;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.Properties;
import java.util.Random;

/** Learns to balance a pole on a cart, by pushing the cart left or right. Each step upright pays 1, for up to 500. */
public final class CartPole {
    private static final int MAX_STEPS = 500;
    private static final double GRAVITY = 9.8;
    private static final double CART_KG = 1.0;
    private static final double POLE_KG = 0.1;
    private static final double HALF_POLE_METRES = 0.5;
    private static final double PUSH_NEWTONS = 10.0;
    private static final double STEP_SECONDS = 0.02;

    private double place;
    private double speed;
    private double angle;
    private double spin;

    private CartPole(Random random) {
        place = random.nextDouble(-0.05, 0.05);
        speed = random.nextDouble(-0.05, 0.05);
        angle = random.nextDouble(-0.05, 0.05);
        spin = random.nextDouble(-0.05, 0.05);
    }

    public static void main(String[] arguments) throws IOException {
        if (arguments.length < 1 || arguments.length > 3) {
            System.err.println("usage: CartPole LOOP [BOOTSTRAP_SERVERS [KAFKA_PROPERTIES_FILE]]");
            System.exit(2);
        }
        System.getProperties().putIfAbsent("org.slf4j.simpleLogger.defaultLogLevel", "warn");
        Properties kafka = new Properties();
        if (arguments.length > 2) {
            try (Reader file = Files.newBufferedReader(Path.of(arguments[2]))) {
                kafka.load(file);
            }
        }
        String servers = arguments.length > 1 ? arguments[1] : "localhost:9092";
        Random random = new Random();
        try (Agent agent = Agent.builder(arguments[0])
                        .kafka(kafka)
                        .bootstrapServers(servers)
                        .start();
                Pacer pacer = new Pacer(agent)) {
            for (long number = 1; ; number++) {
                Episode episode = new CartPole(random).balance(agent, pacer);
                System.out.printf("episode %d: return %d, version %d%n", number, episode.steps(), episode.version());
            }
        } catch (HeadraceException error) {
            System.err.println(error.getMessage());
            System.exit(1);
        }
    }

    private Episode balance(Agent agent, Pacer pacer) {
        Episode episode = agent.episode(observation());
        while (!episode.done()) {
            pacer.await(Duration.ofMinutes(2));
            push(episode.act().index() == 1 ? PUSH_NEWTONS : -PUSH_NEWTONS);
            boolean fallen = Math.abs(place) > 2.4 || Math.abs(angle) > Math.toRadians(12);
            episode.observe(observation(), 1, fallen, episode.steps() + 1 == MAX_STEPS);
        }
        return episode;
    }

    private Observation observation() {
        return Observation.of(place, speed, angle, spin);
    }

    private void push(double newtons) {
        double mass = CART_KG + POLE_KG;
        double sin = Math.sin(angle);
        double cos = Math.cos(angle);
        double drive = (newtons + POLE_KG * HALF_POLE_METRES * spin * spin * sin) / mass;
        double turning = (GRAVITY * sin - cos * drive) / (HALF_POLE_METRES * (4.0 / 3 - POLE_KG * cos * cos / mass));
        place += STEP_SECONDS * speed;
        speed += STEP_SECONDS * (drive - POLE_KG * HALF_POLE_METRES * turning * cos / mass);
        angle += STEP_SECONDS * spin;
        spin += STEP_SECONDS * turning;
    }
}
