"""cpprb's prioritized buffer."""

import numpy as np
from cpprb import PrioritizedReplayBuffer

from benchmarks.peers.answering import answer
from benchmarks.timing import made_up_errors, warm_rate


def draws(rows, count, alpha, beta, seconds):
    # `sample` also gathers, which Headrace's `draw` does not, so there is only a byte to gather.
    buffer = PrioritizedReplayBuffer(rows, {"byte": {"dtype": np.uint8}}, alpha=alpha)
    buffer.add(byte=np.zeros(rows, np.uint8), priorities=np.random.default_rng(0).exponential(size=rows))
    errors = made_up_errors(count)

    def work():
        buffer.update_priorities(buffer.sample(count, beta)["indexes"], next(errors))
        return count

    return {"value": warm_rate(work, seconds)}


if __name__ == "__main__":
    answer(draws)
