package headrace.agent;

import ai.onnxruntime.OnnxJavaType;
import ai.onnxruntime.OnnxTensor;
import ai.onnxruntime.OrtException;
import ai.onnxruntime.OrtLoggingLevel;
import ai.onnxruntime.OrtSession;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Set;
import java.util.concurrent.locks.ReadWriteLock;
import java.util.concurrent.locks.ReentrantReadWriteLock;
import java.util.stream.LongStream;

/** One version, loaded and ready to act. Safe to call from many threads. */
final class Policy implements AutoCloseable {
    // Inputs must be outside the heap, and such memory is slow to get and is freed only by the collector.
    private static final ThreadLocal<List<ByteBuffer>> INPUTS = ThreadLocal.withInitial(ArrayList::new);

    final long version;
    final boolean trained;
    private final Spaces spaces;
    private final OrtSession session;
    private final boolean takesMask;
    // Closing a session that is running would crash the JVM.
    private final ReadWriteLock inUse = new ReentrantReadWriteLock();
    private boolean closed;

    Policy(Versions.Model model, Spaces spaces) {
        this.spaces = spaces;
        version = Wire.whole(model.manifest(), "version");
        trained = Wire.whole(model.manifest(), "updates") > 0;
        if (!Spaces.of(model.manifest().get("spaces")).equals(spaces)) {
            throw new HeadraceException("it is for other spaces");
        }
        OnnxModel.screen(model.onnx());
        session = open(OnnxModel.withMaskInput(model.onnx(), spaces.action().n()));
        takesMask = session.getInputNames().contains("mask");
        try {
            tryOut();
        } catch (RuntimeException error) {
            close();
            throw error;
        }
    }

    private OrtSession open(byte[] onnx) {
        try (OrtSession.SessionOptions options = new OrtSession.SessionOptions()) {
            Onnx.RUNTIME.setTelemetry(false);
            // An agent is a guest in someone's service: no thread pool, and no spinning on its cores.
            options.setIntraOpNumThreads(1);
            options.setSessionLogLevel(OrtLoggingLevel.ORT_LOGGING_LEVEL_FATAL);
            // Left to guess, ONNX Runtime also takes a format of its own, which was not screened.
            options.addConfigEntry("session.load_model_format", "ONNX");
            return Onnx.RUNTIME.createSession(onnx, options);
        } catch (OrtException error) {
            throw new HeadraceException(error.getMessage(), error);
        }
    }

    /** The first call is also slow, and better spent here than in `act`. */
    private void tryOut() {
        Action trial = greedy(
                spaces.observation().stream()
                        .map(space -> space.packObservation(new double[space.size()]))
                        .toArray(byte[][]::new),
                null);
        if (!spaces.action().allows(trial, null)) {
            throw new HeadraceException("expected " + spaces.action().describeActions(null) + ", got " + trial);
        }
    }

    /** Null if it has been closed, which is only after something else has taken its place. */
    Action greedy(byte[][] observation, boolean[] mask) {
        Map<String, OnnxTensor> inputs = new HashMap<>();
        inUse.readLock().lock();
        try {
            if (closed) {
                return null;
            }
            fill(inputs, observation, mask);
            try (OrtSession.Result result = session.run(inputs, Set.of("action"))) {
                return action((OnnxTensor) result.get(0));
            }
        } catch (OrtException error) {
            throw new HeadraceException("version " + version + " failed: " + error.getMessage(), error);
        } finally {
            inUse.readLock().unlock();
            inputs.values().forEach(OnnxTensor::close);
        }
    }

    private void fill(Map<String, OnnxTensor> inputs, byte[][] observation, boolean[] mask) throws OrtException {
        for (int part = 0; part < observation.length; part++) {
            Space space = spaces.observation().get(part);
            String name = Objects.requireNonNullElse(space.key(), "observation");
            inputs.put(name, tensor(part, observation[part], batchOfOne(space), Dtype.named(space.dtype()).onnx));
        }
        if (takesMask) {
            byte[] flags = new byte[spaces.action().n()];
            for (int index : Exploration.allowed(flags.length, mask)) {
                flags[index] = 1;
            }
            inputs.put("mask", tensor(observation.length, flags, new long[] {1, flags.length}, OnnxJavaType.BOOL));
        }
    }

    private OnnxTensor tensor(int slot, byte[] data, long[] shape, OnnxJavaType type) throws OrtException {
        List<ByteBuffer> buffers = INPUTS.get();
        if (slot == buffers.size()) {
            buffers.add(ByteBuffer.allocateDirect(data.length));
        } else if (buffers.get(slot).capacity() < data.length) {
            buffers.set(slot, ByteBuffer.allocateDirect(data.length));
        }
        return OnnxTensor.createTensor(
                Onnx.RUNTIME, buffers.get(slot).clear().put(data).flip(), shape, type);
    }

    private Action action(OnnxTensor output) {
        Space space = spaces.action();
        Dtype kind = Dtype.named(space.dtype());
        if (output.getInfo().type != kind.onnx
                || !Arrays.equals(output.getInfo().getShape(), batchOfOne(space))) {
            throw new HeadraceException("expected one " + space.dtype() + " action, got " + output.getInfo());
        }
        ByteBuffer bytes = output.getByteBuffer().order(ByteOrder.LITTLE_ENDIAN);
        if (space.discrete()) {
            return Action.ofIndex((int) Math.max(-1, Math.min(bytes.getLong(), Integer.MAX_VALUE)));
        }
        double[] values = new double[space.size()];
        Arrays.setAll(values, at -> kind == Dtype.FLOAT32 ? bytes.getFloat(4 * at) : bytes.getDouble(8 * at));
        return Action.ofValues(values);
    }

    private static long[] batchOfOne(Space space) {
        return LongStream.concat(LongStream.of(1), space.shape().stream().mapToLong(side -> side))
                .toArray();
    }

    @Override
    public void close() {
        inUse.writeLock().lock();
        try {
            if (!closed) {
                closed = true;
                session.close();
            }
        } catch (OrtException error) {
            throw new HeadraceException(error.getMessage(), error);
        } finally {
            inUse.writeLock().unlock();
        }
    }
}
