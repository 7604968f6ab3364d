package headrace.agent;

/** Kafka or the learner has not given what was needed. Trying again may help. */
public final class UnavailableException extends HeadraceException {
    private static final long serialVersionUID = 1L;

    UnavailableException(String message) {
        super(message);
    }
}
