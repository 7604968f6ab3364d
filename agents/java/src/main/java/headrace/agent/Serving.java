package headrace.agent;

/**
 * What an agent acts on. It is replaced whole, so one read gives policies and a level that belong together.
 * With no `live` policy the baseline acts, if there is one.
 */
record Serving(Rollout rollout, Policy live, Policy candidate, double exploration) {
    /** While the baseline is live, a candidate explores as little as it does, so that they can be compared. */
    static Serving of(Rollout rollout, Policy live, Policy candidate, Options options) {
        if (options.baseline() == null) {
            return new Serving(rollout, live, live == null ? null : candidate, rollout.exploration());
        }
        if (live != null && rollout.proven() && live.trained) {
            return new Serving(rollout, live, candidate, rollout.exploration());
        }
        return new Serving(rollout, null, candidate, Math.min(rollout.exploration(), options.baselineExploration()));
    }

    long version() {
        return live == null ? 0 : live.version;
    }
}
