"""Admitting jobs to a small cluster: `python examples/admission.py`.

Shows DQN, action masks, rewards in cents, and a task that never ends.
"""

import numpy as np

REFUSE, RUN_HERE, RENT = range(3)
SLOTS, RENT_CENTS_A_SLOT = 8, 250
# Slots, cents paid, and whether the data may leave the building.
JOBS = [(1, 40, True), (2, 600, True), (3, 700, False), (2, 3000, False)]
QUIET_MIX, RUSH_MIX = [0.3, 0.2, 0.48, 0.02], [0.2, 0.2, 0.3, 0.3]


class Cluster:
    def __init__(self, seed):
        # Arrivals have their own generator, so that every controller meets the same ones.
        self._arrivals, self._endings = map(np.random.default_rng, [(seed, 0), (seed, 1)])
        self._running, self._rush, self._job = [], False, 0

    def observe(self):
        return {"free_slots": SLOTS - sum(self._running), "job": self._job, "rush": [self._rush]}

    def mask(self):
        slots, _, may_leave = JOBS[self._job]
        return [True, slots <= SLOTS - sum(self._running), may_leave]

    def step(self, action):
        """Gives the cents earned, and moves on to the next arrival."""
        slots, cents, _ = JOBS[self._job]
        if action == RUN_HERE:
            self._running.append(slots)
        self._running = [job for job in self._running if self._endings.random() > (0.06 if self._rush else 0.3)]
        self._rush ^= self._arrivals.random() < 0.02
        self._job = int(self._arrivals.choice(len(JOBS), p=RUSH_MIX if self._rush else QUIET_MIX))
        return [0, cents, cents - slots * RENT_CENTS_A_SLOT][action]


def rule(seen, mask):
    """Runs what fits, but keeps two slots for the best customers. Rents when that pays.

    Two earns more than any other fixed number from 0 to 6.
    """
    slots, cents, _ = JOBS[seen["job"]]
    if mask[RUN_HERE] and (seen["job"] == 3 or seen["free_slots"] - slots >= 2):
        return RUN_HERE
    return RENT if mask[RENT] and cents > slots * RENT_CENTS_A_SLOT else REFUSE


def main():
    from local_loop import local_loop

    with local_loop(__file__) as (agent, pacer):
        for block in range(5):
            cluster, twin, learned, ruled = Cluster(block), Cluster(block), 0, 0
            episode = agent.episode(cluster.observe())
            for _ in range(10_000):
                pacer.wait()
                cents = cluster.step(episode.act(mask=cluster.mask()))
                episode.observe(cluster.observe(), cents)
                learned, ruled = learned + cents, ruled + twin.step(rule(twin.observe(), twin.mask()))
            print(f"{10_000 * (block + 1):,} jobs: {learned / 10_000:.0f} cents a job", flush=True)
    print(f"Cents a job, over the same last 10,000 jobs: rule {ruled / 10_000:.0f}, learned {learned / 10_000:.0f}")


if __name__ == "__main__":
    main()
