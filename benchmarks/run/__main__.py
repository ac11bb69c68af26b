"""Runs `make bench-run`, which measures `hyperfed run`, a large bundle and arrays."""

import argparse
import logging
import sys
from collections.abc import Callable
from pathlib import Path

import uvloop

from benchmarks.figures import RESULTS, Figure, report
from benchmarks.run import arrays, first_line, large_bundle

_PARTS: dict[str, Callable[[], list[Figure]]] = {
    "first-line": first_line.measure,
    "large-bundle": lambda: uvloop.run(large_bundle.measure()),
    "arrays": lambda: uvloop.run(arrays.measure()),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run", description=__doc__)
    parser.add_argument("--only", action="append", choices=_PARTS, help="repeatable")
    parser.add_argument("--output", type=Path, default=RESULTS / "run.json")
    options = parser.parse_args()
    logging.basicConfig(level=logging.ERROR)
    parts = options.only or list(_PARTS)
    figures = [figure for part in parts for figure in _PARTS[part]()]
    sys.exit(not report(figures, options.output, {"parts": parts}))


main()
