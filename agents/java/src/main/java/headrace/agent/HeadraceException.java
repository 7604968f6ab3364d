package headrace.agent;

/** A fault other than a wrong argument or a call out of turn, which throw Java's own exceptions. */
public class HeadraceException extends RuntimeException {
    private static final long serialVersionUID = 1L;

    HeadraceException(String message) {
        super(message);
    }

    HeadraceException(String message, Throwable cause) {
        super(message, cause);
    }

    static HeadraceException interrupted(InterruptedException cause) {
        Thread.currentThread().interrupt();
        return new HeadraceException("interrupted while waiting for Kafka", cause);
    }

    /** Kafka's clients wrap what went wrong in several layers that say little. */
    static String reason(Throwable error) {
        while (!(error instanceof HeadraceException) && error.getCause() != null) {
            error = error.getCause();
        }
        return error instanceof HeadraceException ? error.getMessage() : error.toString();
    }
}
