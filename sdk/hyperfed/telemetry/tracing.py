"""Records spans. Between processes and in the store, a span travels as a W3C `traceparent`."""

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import TYPE_CHECKING, Literal

from hyperfed.telemetry.environment import exporters

if TYPE_CHECKING:
    from hyperfed.telemetry.tracer import Tracer

HEADER = "traceparent"
Attributes = Mapping[str, str | int | Sequence[str]]
SpanKind = Literal["INTERNAL", "CLIENT", "SERVER"]

_NO_SPAN = nullcontext()
_tracer: "Tracer | None" = None


@cache
def _own_tracer(service: str) -> "Tracer | None":
    if not (names := exporters("TRACES", os.environ)):
        return None
    from hyperfed.telemetry.exporting import start_tracing

    return start_tracing(service, names)


def start(service: str) -> None:
    """Export this process's spans, if the environment asks for that."""
    global _tracer
    _tracer = _tracer or _own_tracer(service)


def join() -> None:
    """Add the client's spans to the traces of a program that has set up OpenTelemetry itself."""
    global _tracer
    if not _tracer and "opentelemetry.trace" in sys.modules:
        from hyperfed.telemetry.tracer import applications_tracer

        _tracer = applications_tracer()
    start("hyperfed-client")


def enabled() -> bool:
    return _tracer is not None


def span(
    name: str, parent: str = "", kind: SpanKind = "INTERNAL", attributes: Attributes | None = None
) -> AbstractContextManager[object]:
    """Open a span. Without a `parent` it belongs to the current span, or begins a trace."""
    return _tracer.span(name, parent, kind, attributes) if _tracer else _NO_SPAN


def continued(
    name: str, parent: str, kind: SpanKind = "INTERNAL", attributes: Attributes | None = None
) -> AbstractContextManager[object]:
    """Open a span only if there is a `parent`."""
    return span(name, parent, kind, attributes) if parent else _NO_SPAN


def past(name: str, parent: str, start: float, end: float, attributes: Attributes) -> None:
    """Record a span that is over. The times are those of `time.time`."""
    if _tracer and parent:
        _tracer.past(name, parent, start, end, attributes)


def annotate(attributes: Attributes, failure: str = "") -> None:
    if _tracer:
        _tracer.annotate(attributes, failure)


def current() -> str:
    """Return the `traceparent` of the current span, or "" outside one."""
    return _tracer.current() if _tracer else ""


def current_if_sampled() -> str:
    parent = current()
    return parent if parent and int(parent[-2:], 16) & 1 else ""
