"""Runs `make bench-stalls`, which measures what others notice of costly requests."""

import argparse
import gc
import logging
import sys
from pathlib import Path

import uvloop

from benchmarks.figures import RESULTS, Figure, report
from benchmarks.stalls import cases, preemption

_LIVE = {
    "gangs": cases.gangs,
    "policies": cases.policies,
    "broad-override": cases.broad_override,
    "victims": cases.victims,
}
_CASES = (*_LIVE, "decision")
_SMALLER_FLEETS = (8, 16, 32)
_ONLY_ON_REQUEST = (("broad-override", 10), ("decision", 10))
"""Each would add most of a minute."""


def _measure(case: str, size: int) -> list[Figure]:
    if case in _LIVE:
        return uvloop.run(_LIVE[case](size))
    fleets = (*(_SMALLER_FLEETS if size == 1 else ()), cases.NODES * size)
    return [preemption.decision(nodes) for nodes in fleets]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stalls", description=__doc__)
    parser.add_argument("--only", action="append", choices=_CASES, help="repeatable")
    parser.add_argument("--size", action="append", type=int, help="repeatable; 1 and 10 by default")
    parser.add_argument("--output", type=Path, default=RESULTS / "stalls.json")
    options = parser.parse_args()
    if not all(1 <= size <= 10 for size in options.size or ()):
        parser.error("a size is from 1 to 10")
    logging.basicConfig(level=logging.ERROR)
    # A full collection would stop every model member at once.
    gc.set_threshold(50_000, 10, 1 << 30)
    runs = [(case, size) for size in options.size or (1, 10) for case in options.only or _CASES]
    if not (options.size or options.only):
        runs = [run for run in runs if run not in _ONLY_ON_REQUEST]
    figures = [figure for run in runs for figure in _measure(*run)]
    sys.exit(not report(figures, options.output, {"runs": runs}))


main()
