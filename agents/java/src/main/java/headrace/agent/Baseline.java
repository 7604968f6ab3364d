package headrace.agent;

/** The rule that you use today, which serves as version 0. It may be called from any thread that acts. */
@FunctionalInterface
public interface Baseline {
    /** `mask` is null if the step has none. */
    Action act(Observation observation, boolean[] mask);
}
