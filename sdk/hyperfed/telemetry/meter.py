"""Implements the instruments of `metrics` on OpenTelemetry's API."""

import asyncio
from concurrent.futures import Future
from functools import cache
from typing import TYPE_CHECKING

from opentelemetry import metrics

import hyperfed

if TYPE_CHECKING:
    from hyperfed.telemetry.metrics import Counter, Histogram, Read

_LOOP_SECONDS = 8


class Meter:
    def __init__(self, provider: metrics.MeterProvider) -> None:
        self._meter = provider.get_meter("hyperfed", hyperfed.__version__)
        self.counter, self.histogram = cache(self._counter), cache(self._histogram)

    def _counter(self, wanted: "Counter") -> metrics.Counter:
        return self._meter.create_counter(wanted.name, description=wanted.description)

    def _histogram(self, wanted: "Histogram") -> metrics.Histogram:
        return self._meter.create_histogram(
            wanted.name, "s", wanted.description, explicit_bucket_boundaries_advisory=wanted.buckets
        )

    def observe(self, name: str, description: str, read: "Read", *, growing: bool) -> None:
        loop, meter = asyncio.get_running_loop(), self._meter

        def answer(future: Future[list[metrics.Observation]]) -> None:
            try:
                future.set_result([metrics.Observation(*reading) for reading in read()])
            except Exception as error:
                future.set_exception(error)

        def collect(_: metrics.CallbackOptions) -> list[metrics.Observation]:
            """Run `read` on the event loop, which owns its data.

            Exporters call from other threads.
            """
            if not loop.is_running():
                return []
            future: Future[list[metrics.Observation]] = Future()
            loop.call_soon_threadsafe(answer, future)
            return future.result(_LOOP_SECONDS)

        if growing:
            meter.create_observable_counter(name, [collect], description=description)
        else:
            meter.create_observable_gauge(name, [collect], description=description)
