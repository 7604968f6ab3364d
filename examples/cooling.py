"""Cooling a server room on a tariff with an evening peak: `python examples/cooling.py`.

Shows SAC, a Dict in raw units, a start from the thermostat's logs, a rate limit that overrides, and reward shaping.
"""

import numpy as np

LIMIT_CELSIUS, MAX_WATTS, RAMP_WATTS = 27.0, 30_000.0, 10_000.0


def reward_terms(steps):
    """The log keeps the bill alone. What overheating costs can be changed later, and applies to the past too."""
    return {"bill": steps.reward, "overheating": -np.maximum(0, steps.next_observation["room_celsius"] - LIMIT_CELSIUS)}


class Room:
    """One day, in half hours."""

    def __init__(self, seed):
        self._random = np.random.default_rng(seed)
        self.hour, self.celsius, self.watts = 0.0, self._random.uniform(23, 26), 12_000.0
        self._base_load = self._random.uniform(35_000, 50_000)

    def observe(self):
        return {
            "room_celsius": self.celsius,
            "load_watts": self._base_load * (1 + 0.25 * np.sin((self.hour - 8) * np.pi / 12)),
            "chiller_watts": self.watts,
            "price_per_watt_hour": 0.0005 if 16 <= self.hour < 20 else 0.0001,
            "hour": self.hour,
        }

    def step(self, wanted_watts):
        """Gives the dollars spent. The chiller cannot ramp as fast as it may be asked to."""
        now = self.observe()
        self.watts = float(np.clip(wanted_watts, self.watts - RAMP_WATTS, self.watts + RAMP_WATTS))
        self.celsius += (now["load_watts"] - 3 * self.watts + 800 * (28 - self.celsius)) / 60_000
        self.celsius += self._random.normal(0, 0.03)
        self.hour += 0.5
        return self.watts * 0.5 * now["price_per_watt_hour"]


def thermostat(seen):
    """Cancels the load, and steers to half a degree below the limit."""
    return np.clip(seen["load_watts"] / 3 + 10_000 * (seen["room_celsius"] - (LIMIT_CELSIUS - 0.5)), 0, MAX_WATTS)


def day(seed, agent, pacer=None):
    """Gives the bill plus the cost of overheating. With no pacer, the thermostat acts and is only recorded."""
    room, cost = Room(seed), 0.0
    episode = agent.episode(room.observe())
    while not episode.done:
        if pacer:
            pacer.wait()
            dollars = room.step(episode.act()[0])
            episode.observe(room.observe(), -dollars, room.hour == 24, applied=room.watts)
        else:
            dollars = room.step(wanted := thermostat(room.observe()))
            episode.record(wanted, room.observe(), -dollars, room.hour == 24, applied=room.watts)
        cost += dollars + 2.0 * max(0, room.celsius - LIMIT_CELSIUS)
    return cost


def main():
    from local_loop import local_loop

    with local_loop(__file__) as (agent, pacer):
        for seed in range(50):
            day(seed, agent)
        for block in range(1, 13):
            learned = np.mean([day(seed, agent, pacer) for seed in range(50 * block, 50 * block + 50)])
            print(
                f"days {50 * block} to {50 * block + 49}: ${learned:.2f} a day, on version {agent.version}", flush=True
            )
        rule = np.mean([day(seed, agent) for seed in range(600, 650)])
    print(f"Dollars a day, over the same last 50 days: thermostat {rule:.2f}, learned {learned:.2f}")


if __name__ == "__main__":
    main()
