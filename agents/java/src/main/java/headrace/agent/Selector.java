package headrace.agent;

import headrace.agent.Rollout.Ref;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.NavigableSet;
import java.util.TreeSet;
import java.util.function.Function;
import org.apache.avro.generic.GenericRecord;

/** Works out what to serve from rollout and control records, and owns the loaded versions. */
final class Selector implements AutoCloseable {
    private static final int MAX_PENDING = 16;
    private static final int MAX_REFUSED = 1000;

    private final Options options;
    private final NavigableSet<Rollout> pending = new TreeSet<>(Rollout.RANK);
    private final Map<Ref, Policy> loaded = new HashMap<>();
    private final List<Policy> open = new ArrayList<>();
    private final Map<Ref, String> refused = new HashMap<>();
    private Rollout applied;
    private GenericRecord order;
    private volatile Serving serving;

    Selector(Options options) {
        this.options = options;
    }

    /** Null before the first. This alone is for any thread. */
    Serving serving() {
        return serving;
    }

    /** Epochs, versions and offsets all count from the start again in a new loop's topics. */
    void startOver() {
        pending.clear();
        loaded.clear();
        refused.clear();
        applied = null;
        order = null;
    }

    void offer(Rollout rollout) {
        if (applied == null || Rollout.RANK.compare(rollout, applied) > 0) {
            pending.add(rollout);
        }
        if (pending.size() > MAX_PENDING) {
            pending.pollFirst();
        }
    }

    void obey(GenericRecord control) {
        order = control;
    }

    /** Serves the highest record that can be, so a bad one shuts out no other. Gives the first fault, or null. */
    String settle(Function<Ref, Versions.Model> fetch) {
        List<Rollout> records = new ArrayList<>(pending.descendingSet());
        if (applied != null) {
            records.add(applied);
        }
        String problem = records.isEmpty() ? "the learner has not published a rollout record yet" : null;
        boolean stranded = false;
        for (Rollout record : records) {
            Rollout rollout = record.obeying(order);
            if (strands(rollout)) {
                stranded = true;
                serve(serving.rollout(), serving.live(), null);
                problem =
                        problem == null ? "the loop was rolled back to its baseline, and this agent has none" : problem;
                continue;
            }
            try {
                rollout = stranded ? rollout.only(rollout.live(), rollout.proven()) : rollout;
                Policy live = serveLive(rollout, fetch);
                applied = record;
                pending.headSet(record, true).clear();
                // The live version does not wait for the candidate, and stays if that is refused.
                serve(rollout, live, load(rollout.candidate(), rollout.spaces(), fetch));
                return problem;
            } catch (HeadraceException error) {
                problem = problem == null ? error.getMessage() : problem;
                if (record == applied) {
                    break;
                }
            }
        }
        return problem;
    }

    /** Whether it would leave an agent that has been acting with nothing to act on. */
    private boolean strands(Rollout rollout) {
        return rollout.live().version() == 0 && options.baseline() == null && serving != null && serving.live() != null;
    }

    private Policy serveLive(Rollout rollout, Function<Ref, Versions.Model> fetch) {
        rollout.requireSound();
        if (serving != null && !serving.rollout().spaces().equals(rollout.spaces())) {
            throw new HeadraceException("rollout " + rollout.number() + " is for other spaces");
        }
        if (serving == null && options.baseline() != null) {
            // The baseline serves, whatever comes of the model.
            serve(rollout, null, null);
        }
        Policy live = load(rollout.live(), rollout.spaces(), fetch);
        serve(rollout, live, loaded.get(rollout.candidate()));
        return live;
    }

    private Policy load(Ref ref, Spaces spaces, Function<Ref, Versions.Model> fetch) {
        if (ref == null || ref.version() == 0) {
            return null;
        }
        if (!loaded.containsKey(ref) && !refused.containsKey(ref)) {
            try {
                loaded.put(ref, new Policy(fetch.apply(ref), spaces));
                open.add(loaded.get(ref));
            } catch (UnavailableException error) {
                throw error;
            } catch (RuntimeException | OutOfMemoryError error) {
                if (refused.size() >= MAX_REFUSED) {
                    refused.clear();
                }
                refused.put(ref, "version " + ref.version() + " is refused: " + HeadraceException.reason(error));
            }
        }
        if (refused.containsKey(ref)) {
            throw new HeadraceException(refused.get(ref));
        }
        return loaded.get(ref);
    }

    private void serve(Rollout rollout, Policy live, Policy candidate) {
        serving = Serving.of(rollout, live, candidate, options);
        List<Policy> retired = open.stream()
                .filter(policy -> policy != live && policy != candidate)
                .toList();
        loaded.values().removeAll(retired);
        open.removeAll(retired);
        retired.forEach(Policy::close);
    }

    @Override
    public void close() {
        open.forEach(Policy::close);
    }
}
