"""Compares a benchmark's figures with their targets, reports them, and measures processes."""

import math
import os
import platform
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import orjson
import psutil
from rich.console import Console
from rich.table import Table

RESULTS = Path("benchmarks/results")


@dataclass(frozen=True, slots=True)
class Figure:
    """A measurement. Without `at_most` or `at_least` it has no target."""

    name: str
    value: float
    unit: str = ""
    at_most: float | None = None
    at_least: float | None = None
    note: str = ""

    @property
    def verdict(self) -> str:
        if self.at_most is None and self.at_least is None:
            return ""
        most = math.inf if self.at_most is None else self.at_most
        least = -math.inf if self.at_least is None else self.at_least
        return "met" if least <= self.value <= most else "MISSED"

    @property
    def target(self) -> str:
        bounds = (("at least", self.at_least), ("at most", self.at_most))
        return ", ".join(f"{word} {self.show(n)}" for word, n in bounds if n is not None)

    def show(self, number: float) -> str:
        digits = f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}"
        return f"{digits} {self.unit}".strip()


def report(figures: Sequence[Figure], path: Path, details: Mapping[str, object]) -> bool:
    """Print the table, and write it to `path` with `details`. True if no target was missed."""
    table = Table("Figure", "Measured", "Target", "Verdict", "", box=None, pad_edge=False)
    for figure in figures:
        shown = figure.show(figure.value)
        table.add_row(figure.name, shown, figure.target, figure.verdict, figure.note)
    console = Console(markup=False, highlight=False)
    console.width = console.width if console.is_terminal else 200
    console.print(table)
    rows = [asdict(figure) | {"verdict": figure.verdict} for figure in figures]
    path.parent.mkdir(parents=True, exist_ok=True)
    whole = {"figures": rows, "machine": machine(), **details}
    path.write_bytes(orjson.dumps(whole, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))
    console.print(f"Wrote {path}")
    return all(figure.verdict != "MISSED" for figure in figures)


def machine() -> dict[str, object]:
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cores": os.cpu_count(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "python": platform.python_version(),
        "load": [round(load, 1) for load in os.getloadavg()],
    }


def percentile(samples: Iterable[float], percent: float) -> float:
    """By nearest rank, so it is always one of the samples."""
    ordered = sorted(samples)
    return ordered[max(math.ceil(len(ordered) * percent / 100), 1) - 1]


def cpu_seconds(*pids: int) -> float:
    """User and system time of all their threads so far."""
    return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)


def resident_mib(*pids: int) -> float:
    return sum(psutil.Process(pid).memory_info().rss for pid in pids) / 2**20
