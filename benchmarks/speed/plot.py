"""The results as a picture: every run to a target, and the ratios of the other rows."""

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from benchmarks.speed.results import advantage, median
from benchmarks.speed.rows import HEADLINE, ROWS
from benchmarks.speed.table import bounded, headline

_OURS, _PEER, _SHORT, _INK = "#0b6bcb", "#a9b3be", "#d9822b", "#222222"


def _runs(axes, results, row):
    sides = [(side, runs) for side in row.sides if (runs := results.of(row.name, side.name))]
    for place, (side, runs) in enumerate(sides):
        middle = median(runs)
        axes.barh(place, middle.low, 0.7, color=_OURS if side.name == "headrace" else _PEER)
        for run in runs:
            seconds, marker = (run["seconds"], ">") if run["value"] is None else (run["value"], "o")
            axes.plot(seconds, place, marker, color=_INK, markersize=3.5, alpha=0.6, markeredgewidth=0)
        axes.text(1.01, place, bounded(middle, " s"), va="center", transform=axes.get_yaxis_transform())
    axes.set_yticks(range(len(sides)), [side.label for side, _ in sides])
    axes.set_xlim(left=0)
    axes.xaxis.set_visible(bool(sides))
    axes.set_title(row.title, loc="left", fontsize=10)


def _ratios(axes, results):
    labels = []
    for row in ROWS[len(HEADLINE) :]:
        names = {side.name: side.label for side in row.sides}
        for match in row.matches:
            if match.target and (ratio := advantage(results, row, match)):
                place, colour = len(labels), _OURS if ratio.meets(match.target) else _SHORT
                axes.barh(place, ratio.low - 1, 0.6, left=1, color=colour)
                axes.plot(match.target, place, "|", color=_INK, markersize=18, markeredgewidth=1.5)
                axes.text(1.01, place, bounded(ratio, "×"), va="center", transform=axes.get_yaxis_transform())
                kernel = names[match.ours].removeprefix("Headrace")
                labels.append(f"{row.title}{kernel}\nagainst {names[match.peers[0]]}".replace("`", ""))
    axes.axvline(1, color=_PEER, linewidth=1)
    axes.set_xscale("log")
    axes.use_sticky_edges = False
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.xaxis.set_minor_formatter("")
    axes.set_yticks(range(len(labels)), labels)


def plot(results, path):
    figure = Figure(figsize=(13, 8), layout="constrained")
    left, right = figure.subfigures(1, 2)
    mean = headline(results)
    summary = f"\n{bounded(mean, '×')} the speed of the faster of SB3 and SBX, on the geometric mean" if mean else ""
    left.suptitle(f"Seconds to the target return; less is better{summary}", fontsize=11)
    for axes, row in zip(left.subplots(len(HEADLINE)), HEADLINE, strict=True):
        _runs(axes, results, row)
    right.suptitle("Headrace's speed as a multiple of the peer's; more is better", fontsize=11)
    _ratios(right.subplots(), results)
    for axes in (*left.axes, *right.axes):
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=9)
    for part, keys in [
        (left, [("s", _PEER, "median"), ("o", _INK, "one run"), (">", _INK, "missed its cap")]),
        (right, [("|", _INK, "target"), ("s", _OURS, "met"), ("s", _SHORT, "not met")]),
    ]:
        handles = [
            Line2D([], [], marker=marker, color=colour, linestyle="", label=text) for marker, colour, text in keys
        ]
        part.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)
