package headrace.agent;

import ai.onnxruntime.OnnxJavaType;
import java.nio.ByteBuffer;
import java.util.Locale;

/** The value types that both Java 17 and ONNX Runtime's Java API have. */
enum Dtype {
    FLOAT32(OnnxJavaType.FLOAT, -Dtype.MAX_MAGNITUDE, Dtype.MAX_MAGNITUDE),
    FLOAT64(OnnxJavaType.DOUBLE, -Dtype.MAX_MAGNITUDE, Dtype.MAX_MAGNITUDE),
    BOOL(OnnxJavaType.BOOL, 0, 1),
    UINT8(OnnxJavaType.UINT8, 0, 255),
    INT8(OnnxJavaType.INT8, Byte.MIN_VALUE, Byte.MAX_VALUE),
    INT16(OnnxJavaType.INT16, Short.MIN_VALUE, Short.MAX_VALUE),
    INT32(OnnxJavaType.INT32, Integer.MIN_VALUE, Integer.MAX_VALUE),
    // Values come as doubles, so a larger one may have been rounded on its way here.
    INT64(OnnxJavaType.INT64, 1 - 0x1p53, 0x1p53 - 1);

    static final double MAX_MAGNITUDE = 1e15;

    final OnnxJavaType onnx;
    final double least;
    final double most;

    Dtype(OnnxJavaType onnx, double least, double most) {
        this.onnx = onnx;
        this.least = least;
        this.most = most;
    }

    static Dtype named(String name) {
        try {
            return valueOf(name.toUpperCase(Locale.ROOT));
        } catch (IllegalArgumentException unknown) {
            throw new HeadraceException("the Java agent does not support dtype " + name
                    + "; declare float32, float64, bool, uint8 or a signed integer");
        }
    }

    boolean whole() {
        return this != FLOAT32 && this != FLOAT64;
    }

    double round(double value) {
        return this == FLOAT32 ? (float) value : value;
    }

    void put(ByteBuffer into, double value) {
        switch (this) {
            case FLOAT32 -> into.putFloat((float) value);
            case FLOAT64 -> into.putDouble(value);
            case INT16 -> into.putShort((short) value);
            case INT32 -> into.putInt((int) value);
            case INT64 -> into.putLong((long) value);
            default -> into.put((byte) (int) value);
        }
    }
}
