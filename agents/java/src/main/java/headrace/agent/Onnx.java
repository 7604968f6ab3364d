package headrace.agent;

import ai.onnxruntime.OrtEnvironment;
import ai.onnxruntime.OrtLoggingLevel;
import java.lang.reflect.Field;
import java.lang.reflect.Method;
import org.slf4j.LoggerFactory;

/** The process's ONNX Runtime, which loads with the first version. */
final class Onnx {
    static final OrtEnvironment RUNTIME = OrtEnvironment.getEnvironment();

    static {
        outliveShutdownHooks();
    }

    private Onnx() {}

    /**
     * ONNX Runtime frees its native environment in a shutdown hook, and a service that is still serving its last
     * requests then aborts. That environment counts references, and only a private call can take one more.
     */
    private static void outliveShutdownHooks() {
        try {
            Field api = Class.forName("ai.onnxruntime.OnnxRuntime").getDeclaredField("ortApiHandle");
            Method create = OrtEnvironment.class.getDeclaredMethod("createHandle", long.class, int.class, String.class);
            api.setAccessible(true);
            create.setAccessible(true);
            create.invoke(null, api.getLong(null), OrtLoggingLevel.ORT_LOGGING_LEVEL_WARNING.getValue(), "headrace");
        } catch (ReflectiveOperationException | RuntimeException error) {
            LoggerFactory.getLogger(Onnx.class)
                    .warn(
                            "with this ONNX Runtime, close the agent before the JVM begins to exit: {}",
                            error.toString());
        }
    }
}
