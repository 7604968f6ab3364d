"""The results as Markdown."""

import math
import statistics

from benchmarks.speed.results import advantage, geometric_mean, median
from benchmarks.speed.rows import HEADLINE, HEADLINE_TARGET, ROWS
from benchmarks.targets import FRESH_EPISODES

_OTHER_FIGURES = {
    "start_and_stop_seconds": "{} s to start and stop, not counted",
    "compile_seconds": "about {} s compiling",
    "p50_in_swaps": "in swaps: p50 {}",
    "p99": "p99 {}",
    "p99.9": "p99.9 {}",
    "greatest": "greatest {}",
}


def number(value):
    return (f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}").replace("-", "−")


def bounded(bounds, suffix=""):
    low, high = (number(end) + suffix for end in bounds)
    if bounds.low == bounds.high:
        return low
    if bounds.high == math.inf:
        return f"more than {low}" if bounds.low else "unknown"
    return f"{low} to {high}" if bounds.low else f"less than {high}"


def headline(results):
    ratios = [advantage(results, row, row.matches[0]) for row in HEADLINE]
    return geometric_mean(ratios) if all(ratios) else None


def _spread(runs, figure="value"):
    """The median, the least and the greatest, and the count."""
    if not runs:
        return "not measured"
    done = [run[figure] for run in runs if run["value"] is not None]
    greatest = number(max(done)) if len(done) == len(runs) else "cap"
    span = f"{number(min(done))}–{greatest}, " if done and len(runs) > 1 else ""
    return f"{bounded(median(runs, figure))} ({span}n={len(runs)})"


def _verdict(met, partial):
    return {True: "met", False: "**not met**", None: "open"}[met] + (", so far" if partial and met is not None else "")


def _partial(results, row, names):
    return any(len(results.of(row.name, name)) < row.repeats for name in names)


def _match_lines(results, row):
    labels = {side.name: side.label for side in row.sides}
    for match in row.matches:
        ours, ratio = results.of(row.name, match.ours), advantage(results, row, match)
        partial = _partial(results, row, [match.ours, *match.peers])
        kernel = labels[match.ours].removeprefix("Headrace")
        yield [
            f"`{row.name}`",
            f"{row.title}{kernel} ({row.unit})",
            _spread(ours),
            "; ".join(f"{labels[peer]}: {_spread(results.of(row.name, peer))}" for peer in match.peers),
            bounded(ratio, "×") if ratio else "",
            f"{match.target:g}×" if match.target else "",
            _verdict(ratio and ratio.meets(match.target), partial) if match.target else "",
        ]
    if row.most_p99:
        ours = results.of(row.name, "headrace")
        met = median(ours, "p99").high < row.most_p99 if ours else None
        verdict = _verdict(met, _partial(results, row, ["headrace"]))
        yield [
            "",
            f"The same, p99 during swaps ({row.unit})",
            _spread(ours, "p99"),
            "",
            "",
            f"< {row.most_p99}",
            verdict,
        ]


def _headline_line(results):
    mean = headline(results)
    partial = any(_partial(results, row, ["headrace", *row.matches[0].peers]) for row in HEADLINE)
    verdict = _verdict(mean and mean.meets(HEADLINE_TARGET), partial)
    title = "**Time to target, geometric mean**"
    return [
        "",
        title,
        "",
        "The faster of SB3 and SBX",
        bounded(mean, "×") if mean else "",
        f"{HEADLINE_TARGET}×",
        verdict,
    ]


def _others(runs):
    present = {key: text for key, text in _OTHER_FIGURES.items() if key in runs[0]}
    return "; ".join(text.format(number(statistics.median(run[key] for run in runs))) for key, text in present.items())


def _run_lines(results):
    for row in HEADLINE:
        for side in row.sides:
            if runs := results.of(row.name, side.name):
                fresh = [run["fresh_return"] for run in runs if run["value"] is not None]
                held = sum(value >= row.target_return for value in fresh)
                yield [
                    f"`{row.name}`",
                    side.label,
                    f"{len(fresh)} of {len(runs)}",
                    ", ".join(sorted({number(run["seconds"]) for run in runs})),
                    bounded(median(runs)),
                    bounded(median(runs, "steps", reached_by="steps")),
                    f"{held} of {len(fresh)}, median {number(statistics.median(fresh))}" if fresh else "",
                    _others(runs),
                ]


def _notes(results):
    for row in ROWS:
        notes = [row.note] if row.note else []
        for side in row.sides:
            if runs := results.of(row.name, side.name):
                threads = f"{runs[0]['threads']} threads" if runs[0]["threads"] > 1 else ""
                if facts := "; ".join(filter(None, [threads, "" if row.cap else _others(runs)])):
                    notes.append(f"{side.label}: {facts}")
        if notes:
            yield f"- `{row.name}`: {'. '.join(notes)}."


def _table(head, lines):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [head, ["---"] * len(head), *lines])


def markdown(results):
    lines = [line for row in HEADLINE for line in _match_lines(results, row)]
    lines += [_headline_line(results), *(line for row in ROWS[len(HEADLINE) :] for line in _match_lines(results, row))]
    confirmed = f"Held on {FRESH_EPISODES} fresh episodes"
    parts = [
        "Medians, with the least, the greatest and the count in brackets. A ratio above 1 is in Headrace's favour.",
        _table(["Row", "Work", "Headrace", "Peer", "Ratio", "Target", "Result"], lines),
        _table(["Row", "Side", "Reached", "Cap, s", "Seconds", "Steps", confirmed, "Also"], _run_lines(results)),
        "\n".join(_notes(results)),
    ]
    for key, name in (("machine", "Machine"), ("versions", "Versions"), ("commit", "Commit")):
        parts.append(f"{name}: {'; and '.join(sorted({run[key] for run in results.all}))}.")
    return "\n\n".join(parts)
