package headrace.agent;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;

/** Which side of a canary serves a step. The order is that of the numbers on the wire. */
enum Arm {
    LIVE,
    CANDIDATE,
    BASELINE,
    COMPARED;

    static final double MAX_SHARE = 0.5;

    static Arm draw(long candidate, double share, long episode, long segment) {
        byte[] hash = Wire.sha256(Wire.buffer(24)
                .putLong(candidate)
                .putLong(episode)
                .putLong(segment)
                .array());
        double draw = Integer.toUnsignedLong(
                        ByteBuffer.wrap(hash).order(ByteOrder.LITTLE_ENDIAN).getInt())
                / 0x1p32;
        return draw >= MAX_SHARE ? COMPARED : draw < share ? CANDIDATE : LIVE;
    }
}
