"""What the demo has seen so far, and its plot."""

from collections import deque
from pathlib import Path

from headrace_schemas.records import Status

_RATE_MICROS = 1_000_000


class Curve:
    def __init__(self, env: str, target: float) -> None:
        self.env, self.target = env, target
        self.training: dict[int, float] = {}
        self.greedy: dict[int, float] = {}
        self._recent: deque[Status] = deque()

    @property
    def status(self) -> Status | None:
        return self._recent[-1] if self._recent else None

    @property
    def steps_per_second(self) -> float:
        first, last = self._recent[0], self._recent[-1]
        return (last.stored - first.stored) * 1e6 / max(1, last.created_at - first.created_at)

    def add_status(self, status: Status) -> None:
        self._recent.append(status)
        while len(self._recent) > 2 and status.created_at - self._recent[1].created_at > _RATE_MICROS:
            self._recent.popleft()
        if status.mean_return is not None:
            self.training[status.stored] = status.mean_return

    def add_test(self, steps: int, mean_return: float) -> None:
        self.greedy[steps] = mean_return

    def save(self, path: Path) -> None:
        rows = [f"{steps},{mean:g}\n" for steps, mean in self.greedy.items()]
        path.write_text("".join(["steps,greedy_return\n", *rows]), encoding="utf-8")

    def plot(self, path: Path) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(8, 4.5), layout="constrained")
        axes = figure.subplots()
        axes.plot(
            list(self.training),
            list(self.training.values()),
            color="#7f8c9b",
            label="agents, exploring (last 20 episodes)",
        )
        axes.plot(
            list(self.greedy),
            list(self.greedy.values()),
            "o-",
            color="#0b6bcb",
            label="published version, greedy",
        )
        axes.axhline(self.target, color="#2e8540", linestyle="--", label=f"target {self.target:g}")
        axes.set_title(self.env, parse_math=False)
        axes.set(xlabel="steps stored", ylabel="return")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        figure.legend(loc="outside lower center", ncols=3, frameon=False)
        figure.savefig(path, dpi=120)
