"""Implements the calls of `tracing` on OpenTelemetry's API."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

import hyperfed

if TYPE_CHECKING:
    from hyperfed.telemetry.tracing import Attributes, SpanKind

_W3C = TraceContextTextMapPropagator()


def _context(parent: str) -> Context | None:
    return _W3C.extract({"traceparent": parent}) if parent else None


class Tracer:
    def __init__(self, provider: trace.TracerProvider) -> None:
        self._tracer = provider.get_tracer("hyperfed", hyperfed.__version__)

    @contextmanager
    def span(
        self, name: str, parent: str, kind: "SpanKind", attributes: "Attributes | None"
    ) -> Iterator[None]:
        if kind == "CLIENT" and not (parent or self.current()):
            parent = os.environ.get("TRACEPARENT", "")  # A CI pipeline passes its trace on here.
        # An error's message may quote a Secret, so only its type is recorded.
        with self._tracer.start_as_current_span(
            name,
            _context(parent),
            trace.SpanKind[kind],
            attributes,
            record_exception=False,
            set_status_on_exception=False,
        ):
            try:
                yield
            except Exception as error:
                # A server's span goes by the status of its answer.
                self.annotate({}, "" if kind == "SERVER" else type(error).__name__)
                raise

    def past(
        self, name: str, parent: str, start: float, end: float, attributes: "Attributes"
    ) -> None:
        span = self._tracer.start_span(
            name, _context(parent), attributes=attributes, start_time=int(min(start, end) * 1e9)
        )
        span.end(int(end * 1e9))

    def annotate(self, attributes: "Attributes", failure: str) -> None:
        span = trace.get_current_span()
        span.set_attributes(attributes)
        if failure:
            span.set_attribute("error.type", failure)
            span.set_status(trace.StatusCode.ERROR, failure)

    def current(self) -> str:
        carrier: dict[str, str] = {}
        _W3C.inject(carrier)
        return carrier.get("traceparent", "")


def applications_tracer() -> Tracer | None:
    provider = trace.get_tracer_provider()
    return None if isinstance(provider, trace.ProxyTracerProvider) else Tracer(provider)
