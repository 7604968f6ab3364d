"""Headrace beside its peers: `make bench`, or `make bench ARGS="cartpole store --seeds 3"`.

Takes the measurements that the results file lacks, then prints the table and draws the plot.
"""

import argparse
import math
import os
import sys
from pathlib import Path

from benchmarks.speed.passes import Plan, take
from benchmarks.speed.peer_processes import ROOT
from benchmarks.speed.plot import plot
from benchmarks.speed.results import Results
from benchmarks.speed.rows import ROWS
from benchmarks.speed.table import markdown

_ROWS = [row.name for row in ROWS]
_SIDES = list(dict.fromkeys(side.name for row in ROWS for side in row.sides))


def _named_number(text):
    name, _, value = text.rpartition("=")
    if name not in ("", *_ROWS, *_SIDES) or not value.isdecimal():
        raise argparse.ArgumentTypeError(f"expected N, ROW=N or SIDE=N with a whole number, got {text!r}")
    return name or None, int(value)


def _arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add, named = parser.add_argument, {"type": _named_number, "nargs": "+", "action": "extend", "default": []}
    add("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(_ROWS)}; by default all")
    add("--sides", nargs="+", metavar="SIDE", help=f"any of {', '.join(_SIDES)}; `headrace` is every kernel too")
    add("--seeds", **named, metavar="[NAME=]N", help="seeds or repeats, for all or for a row or a side")
    add("--cap", **named, metavar="[NAME=]SECONDS", help="for runs to a target; a higher one repeats those that missed")
    add("--seconds", type=float, default=2.0, help="about how long each other measurement is timed; 2 by default")
    add("--minutes", type=float, default=math.inf, help="start no measurement after this long")
    add("--redo", action="store_true", help="first forget the results of these rows and sides")
    add("--report", action="store_true", help="measure nothing")
    add("--results", type=Path, default=ROOT / "bench-results.json", help="by default bench-results.json")
    add("--plot", type=Path, default=ROOT / "docs" / "speed.png", help="by default docs/speed.png")
    arguments = parser.parse_args()
    if unknown := (set(arguments.rows) - set(_ROWS)) | (set(arguments.sides or []) - set(_SIDES)):
        parser.error(f"no such row or side: {', '.join(sorted(unknown))}")
    if not arguments.seconds > 0 or not all(cap for _, cap in arguments.cap):
        parser.error("--seconds and --cap must be above 0")
    if arguments.redo and arguments.report:
        parser.error("--redo would forget results that --report does not take again")
    return arguments


def _chosen(rows, sides):
    for row in ROWS:
        for side in row.sides if row.name in rows else []:
            if side.name in sides or ("headrace" in sides and side.name.startswith("headrace")):
                yield row, side


def main():
    arguments = _arguments()
    results, failures = Results(arguments.results), {}
    chosen = list(_chosen(arguments.rows or _ROWS, arguments.sides or _SIDES))
    for row, side in chosen if arguments.redo else []:
        results.drop(row.name, side.name)
    # Overrides in the shell would pass for defaults.
    for name in set(os.environ) - {"HEADRACE_CACHE_DIR", "HEADRACE_MAVEN_URL"}:
        if name.upper().startswith("HEADRACE_"):
            del os.environ[name]
    if not arguments.report:
        plan = Plan(chosen, dict(arguments.seeds), dict(arguments.cap), arguments.seconds, arguments.minutes)
        failures = take(plan, results)
    if not results.all:
        sys.exit(f"{arguments.results} holds no measurement")
    print(markdown(results))
    plot(results, arguments.plot)
    if failures:
        sys.exit("\n".join(f"{name} {failure}" for name, failure in failures.items()))


if __name__ == "__main__":
    main()
