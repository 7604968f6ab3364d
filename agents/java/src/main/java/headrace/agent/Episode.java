package headrace.agent;

import headrace.agent.Exploration.Explored;
import headrace.agent.Step.Choice;
import java.security.SecureRandom;
import java.time.Instant;
import java.util.OptionalDouble;

/** Made by {@link Agent#episode}. Use each from one thread at a time; one that is dropped counts as truncated. */
public final class Episode {
    private static final SecureRandom IDS = new SecureRandom();

    private final Agent agent;
    private final Space actions;
    private final long id = IDS.nextLong() >>> 1;
    private Observation seen;
    private byte[][] packed;
    private boolean[] mask;
    private Choice choice;
    private Action applied;
    private long steps;
    private long version;
    private boolean done;
    private long segment = -1;
    private long drawnFor;
    private Arm drawn;

    Episode(Agent agent, Observation observation) {
        this.agent = agent;
        version = agent.serving().version();
        actions = agent.spaces().action();
        packed = agent.spaces().pack(observation);
        seen = observation;
    }

    /** Chooses an action for the current observation, with exploration. Never touches the network. */
    public Action act() {
        return act(null);
    }

    /** `mask` has a flag for each discrete action, true if it is allowed. */
    public Action act(boolean[] mask) {
        requireOpen();
        if (choice != null) {
            throw new IllegalStateException("act: expected observe() after the last action");
        }
        boolean[] allowed = allowed(mask);
        Choice made = null;
        while (made == null) {
            made = choose(agent.serving(), allowed);
        }
        hold(made, allowed);
        return made.action();
    }

    /** In place of `act`, or after one that is not followed: an action that something else chose, as version 0. */
    public void take(Action action) {
        take(action, Double.NaN, null);
    }

    /** `probability` is NaN if unknown, and `mask` may be null. */
    public void take(Action action, double probability, boolean[] mask) {
        requireOpen();
        boolean[] allowed = allowed(mask);
        requireAction("action", action, allowed);
        if ((float) probability <= 0 || probability > (actions.discrete() ? 1 : Float.MAX_VALUE)) {
            String expected = actions.discrete() ? "above 0 and at most 1" : "a finite density above 0";
            throw new IllegalArgumentException("probability: expected " + expected + ", got " + probability);
        }
        // What came of overruling a version counts for or against it in a canary.
        long rollout = choice == null ? 0 : choice.rollout();
        hold(new Choice(action, probability, 0, rollout, 0, choice == null ? Arm.BASELINE : choice.arm()), allowed);
    }

    /** Before `observe`: the action really taken, if a limit or a person changed it. Training uses this one. */
    public void applied(Action action) {
        requireChoice("applied");
        requireAction("applied", action, null);
        applied = action;
    }

    /** Reports what the last action led to. At an episode's end, pass the true last observation. */
    public void observe(Observation observation, double reward, boolean terminated, boolean truncated) {
        observe(observation, reward, terminated, truncated, null);
    }

    /** `nextMask` belongs to `observation`, and is the next step's mask unless that is given one. */
    public void observe(
            Observation observation, double reward, boolean terminated, boolean truncated, boolean[] nextMask) {
        requireChoice("observe");
        byte[][] next = agent.spaces().pack(observation);
        boolean[] nextAllowed = actions.checkedMask("nextMask", nextMask, terminated || truncated);
        if (!(Math.abs(reward) <= Dtype.MAX_MAGNITUDE)) {
            throw new IllegalArgumentException(
                    "reward: expected a finite number of at most 1e15 in size, got " + reward);
        }
        byte[] action = actions.packAction(choice.action());
        byte[] taken = applied == null ? action : actions.packAction(applied);
        Instant now = Instant.now();
        long micros = now.getEpochSecond() * 1_000_000 + now.getNano() / 1000;
        agent.outbox.add(new Step(
                id,
                steps,
                micros,
                choice,
                action,
                taken,
                reward,
                terminated,
                truncated,
                packed,
                next,
                mask,
                nextAllowed));
        seen = observation;
        packed = next;
        mask = nextAllowed;
        choice = null;
        done = terminated || truncated;
        steps++;
    }

    /** Its id in the log. */
    public long id() {
        return id;
    }

    public long steps() {
        return steps;
    }

    public boolean done() {
        return done;
    }

    /** The version that chose the last action; before the first, the live one. */
    public long version() {
        return version;
    }

    /** Between `act` and `observe`, the chance that the action had of being chosen. For a box, a density. */
    public OptionalDouble probability() {
        boolean known = choice != null && !Double.isNaN(choice.probability());
        return known ? OptionalDouble.of(choice.probability()) : OptionalDouble.empty();
    }

    /** Null if the version was replaced meanwhile. A canary's arms keep their names, whatever acts in them. */
    private Choice choose(Serving serving, boolean[] allowed) {
        Arm arm = arm(serving);
        Policy policy = arm == Arm.CANDIDATE ? serving.candidate() : serving.live();
        Baseline baseline = agent.options.baseline();
        if (policy != null) {
            Action greedy = policy.greedy(packed, allowed);
            if (greedy == null) {
                return null;
            }
            if (baseline == null || actions.allows(greedy, allowed)) {
                return explore(serving, greedy, allowed, policy.version, arm);
            }
        }
        if (baseline == null) {
            throw new HeadraceException("there is no version to act on: the learner is still learning from logged "
                    + "steps. Give the agent a baseline, or call take() while agent.version() is 0");
        }
        Action ruled = baseline.act(seen, allowed == null ? null : allowed.clone());
        return explore(serving, ruled, allowed, 0, arm == Arm.LIVE ? Arm.BASELINE : arm);
    }

    private Choice explore(Serving serving, Action greedy, boolean[] allowed, long by, Arm arm) {
        if (!actions.allows(greedy, allowed)) {
            throw new HeadraceException((by == 0 ? "the baseline" : "version " + by) + " chose " + greedy + ", not "
                    + actions.describeActions(allowed));
        }
        double level = serving.exploration();
        Explored explored = Exploration.explore(actions, greedy, allowed, level, agent.random::nextDouble);
        return new Choice(
                explored.action(), explored.probability(), by, serving.rollout().number(), level, arm);
    }

    /** It is drawn at a segment's first action, and lasts for as long as its candidate does. */
    private Arm arm(Serving serving) {
        long candidate = serving.candidate() == null ? 0 : serving.candidate().version;
        long now = steps / serving.rollout().segmentSteps();
        if (now != segment) {
            segment = now;
            drawnFor = candidate;
            drawn = candidate == 0
                    ? Arm.LIVE
                    : Arm.draw(candidate, serving.rollout().share(), id, segment);
        }
        return drawnFor == candidate ? drawn : Arm.LIVE;
    }

    private boolean[] allowed(boolean[] given) {
        return given == null ? mask : actions.checkedMask("mask", given, false);
    }

    private void hold(Choice made, boolean[] allowed) {
        choice = made;
        mask = allowed;
        applied = null;
        version = made.version();
    }

    private void requireAction(String field, Action action, boolean[] allowed) {
        if (!actions.allows(action, allowed)) {
            throw new IllegalArgumentException(
                    field + ": expected " + actions.describeActions(allowed) + ", got " + action);
        }
    }

    private void requireChoice(String call) {
        requireOpen();
        if (choice == null) {
            throw new IllegalStateException(call + ": expected act() or take() first");
        }
    }

    private void requireOpen() {
        if (done) {
            throw new IllegalStateException("the episode has ended; start another with episode()");
        }
    }
}
