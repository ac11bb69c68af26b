"""Defines metric instruments that do nothing until `start` has set up an exporter."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hyperfed.errors import ConfigError
from hyperfed.telemetry import environment

if TYPE_CHECKING:
    from hyperfed.telemetry.meter import Meter

Reading = tuple[float, Mapping[str, str]]
"""A value and its labels."""
Read = Callable[[], Iterable[Reading]]

QUICK = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
SLOW = (0.1, 1, 10, 30, 60, 300, 900, 1800, 3600, 3 * 3600, 6 * 3600, 12 * 3600, 86400, 7 * 86400)

_meter: "Meter | None" = None


def start(service: str, listen: str) -> None:
    """Start exporting. `listen` is the address for Prometheus to scrape, or empty for none."""
    global _meter
    if listen and environment.disabled(os.environ):
        raise ConfigError("--metrics-listen can't work while OTEL_SDK_DISABLED is true")
    names = environment.exporters("METRICS", os.environ)
    if environment.PROMETHEUS in names:
        names.remove(environment.PROMETHEUS)
        listen = listen or environment.prometheus_address(os.environ)
    if names or listen:
        from hyperfed.telemetry.exporting import start_metrics

        _meter = start_metrics(service, names, listen)


def enabled() -> bool:
    return _meter is not None


def gauge(name: str, description: str, read: Read) -> None:
    """`read` is called for each scrape or export, on the event loop that is running now."""
    if _meter:
        _meter.observe(name, description, read, growing=False)


def total(name: str, description: str, read: Read) -> None:
    """Like `gauge`, for a count that the caller keeps. Prometheus adds `_total` to the name."""
    if _meter:
        _meter.observe(name, description, read, growing=True)


@dataclass(frozen=True, eq=False)
class Counter:
    name: str
    description: str

    def add(self, **labels: str) -> None:
        if _meter:
            _meter.counter(self).add(1, labels)


@dataclass(frozen=True, eq=False)
class Histogram:
    name: str
    description: str
    buckets: Sequence[float] = QUICK

    def record(self, seconds: float, **labels: str) -> None:
        if _meter:
            # Two machines' clocks may disagree.
            _meter.histogram(self).record(max(seconds, 0), labels)
