"""Reverb: a writer and a server with one table, in memory."""

import reverb

from benchmarks.peers.answering import answer
from benchmarks.timing import BLOCK_STEPS, store_rate

_CAPACITY = 1_000_000


def store(packed, seconds):
    """An item is a step or, packed, a whole block, in which no step can be drawn alone."""
    item_steps = BLOCK_STEPS if packed else 1
    selectors = reverb.selectors.Uniform(), reverb.selectors.Fifo()
    table = reverb.Table("steps", *selectors, _CAPACITY // item_steps, reverb.rate_limiters.MinSize(1))
    server = reverb.Server([table])
    client = reverb.Client(f"127.0.0.1:{server.port}")
    chunk = BLOCK_STEPS // item_steps
    with client.writer(chunk, chunk_length=chunk, max_in_flight_items=4 * BLOCK_STEPS) as writer:

        def add(*item):
            writer.append(item)
            writer.create_item("steps", 1, 1.0)

        def singly(*columns):
            for step in zip(*columns, strict=True):
                add(*step)

        def await_stored(steps):
            writer.flush()
            assert client.server_info()["steps"].rate_limiter_info.insert_stats.completed * item_steps == steps

        value = store_rate(add if packed else singly, await_stored, seconds)
    server.stop()
    return {"value": value}


if __name__ == "__main__":
    answer(store)
