"""The demo's live view, on stderr. Outside a terminal it is a line every few seconds."""

import time
from typing import Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from headrace_cli.demo.curve import Curve

_BARS = "▁▂▃▄▅▆▇█"
_SPARK_WIDTH = 60


class View:
    def __init__(self, curve: Curve) -> None:
        self._curve, self._console = curve, Console(stderr=True, markup=False, highlight=False)
        self._live = Live(console=self._console, auto_refresh=False) if self._console.is_terminal else None
        self._due_at = 0.0

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._due_at = 0.0
        self.refresh()
        if self._live:
            self._live.stop()

    def refresh(self) -> None:
        if time.monotonic() < self._due_at:
            return
        self._due_at = time.monotonic() + (0.2 if self._live else 2.0)
        if self._live:
            self._live.update(self._panel(), refresh=True)
        elif figures := self._figures():
            self._console.print(", ".join(f"{name} {value}" for name, value in figures.items()), soft_wrap=True)

    def _figures(self) -> dict[str, str]:
        curve = self._curve
        if (status := curve.status) is None:
            return {}
        greedy = next(reversed(curve.greedy.values()), None)
        return {
            "return": "-" if status.mean_return is None else f"{status.mean_return:.1f}",
            "greedy": "-" if greedy is None else f"{greedy:.1f}",
            "steps": f"{status.stored:,}",
            "steps/s": f"{curve.steps_per_second:,.0f}",
            "loss": "-" if status.loss is None else f"{status.loss:.3f}",
            "ε": f"{status.epsilon:.2f}",
            "lag": f"{status.lag:,}",
            "version": str(status.live_version),
        }

    def _panel(self) -> Panel:
        curve = self._curve
        body: RenderableType = Text("Kafka is up. Starting the learner and the agents…")
        if figures := self._figures():
            table = Table(*figures, box=None, header_style="dim", expand=True, pad_edge=False)
            table.add_row(*figures.values(), style="bold")
            body = Group(table, Text(), Text.assemble(("greedy  ", "dim"), (self._sparkline(), "cyan")))
        return Panel(body, title=Text(f"Headrace: {curve.env} to {curve.target:g}"), width=min(78, self._console.width))

    def _sparkline(self) -> str:
        values = list(self._curve.greedy.values())[-_SPARK_WIDTH:]
        low, high = min(values, default=0), max([*values, self._curve.target])
        return "".join(_BARS[round((value - low) / (high - low or 1) * (len(_BARS) - 1))] for value in values)
