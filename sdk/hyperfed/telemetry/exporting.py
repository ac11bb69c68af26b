"""Sets up OpenTelemetry's exporters. Its SDK reads most environment variables itself."""

import atexit
import logging
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterable
from importlib import import_module
from typing import TYPE_CHECKING, Any

from opentelemetry.sdk.resources import OTELResourceDetector, Resource

import hyperfed
from hyperfed.errors import ConfigError
from hyperfed.health import split_address
from hyperfed.telemetry.environment import CONSOLE, GRPC, HTTP, flush_seconds
from hyperfed.telemetry.meter import Meter
from hyperfed.telemetry.tracer import Tracer

if TYPE_CHECKING:
    from opentelemetry.sdk.metrics.export import MetricReader

log = logging.getLogger(__name__)

_OTLP = "opentelemetry.exporter.otlp.proto"
_SPAN_EXPORTERS = {
    GRPC: f"{_OTLP}.grpc.trace_exporter:OTLPSpanExporter",
    HTTP: f"{_OTLP}.http.trace_exporter:OTLPSpanExporter",
    CONSOLE: "opentelemetry.sdk.trace.export:ConsoleSpanExporter",
}
_METRIC_EXPORTERS = {
    GRPC: f"{_OTLP}.grpc.metric_exporter:OTLPMetricExporter",
    HTTP: f"{_OTLP}.http.metric_exporter:OTLPMetricExporter",
    CONSOLE: "opentelemetry.sdk.metrics.export:ConsoleMetricExporter",
}


def start_tracing(service: str, names: Iterable[str]) -> Tracer | None:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    try:
        provider = TracerProvider(resource=_resource(service), shutdown_on_exit=False)
        for name in names:
            provider.add_span_processor(BatchSpanProcessor(_exporter(name, _SPAN_EXPORTERS)))
    except Exception as error:  # The SDK's errors have no common base.
        log.warning("no traces are exported; check the OTEL_ variables: %s", error)
        return None
    _at_exit(provider.shutdown)
    return Tracer(provider)


def start_metrics(service: str, names: Iterable[str], listen: str) -> Meter:
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader

    readers = [_serve_prometheus(listen)] if listen else []
    for name in names:
        try:
            readers.append(PeriodicExportingMetricReader(_exporter(name, _METRIC_EXPORTERS)))
        except Exception as error:
            log.warning("no metrics are pushed; check the OTEL_ variables: %s", error)
    provider = MeterProvider(readers, _resource(service), shutdown_on_exit=False)
    _at_exit(provider.shutdown)
    return Meter(provider)


def _exporter(name: str, classes: dict[str, str]) -> Any:
    module, _, class_name = classes[name].partition(":")
    create = getattr(import_module(module), class_name)
    return create(out=sys.stderr) if name == CONSOLE else create()


def _resource(service: str) -> Resource:
    ours = {
        "service.name": service,
        "service.version": hyperfed.__version__,
        "service.instance.id": f"{socket.gethostname()}-{os.getpid()}",
    }
    return Resource.create(ours).merge(OTELResourceDetector().detect())


def _serve_prometheus(listen: str) -> "MetricReader":
    from opentelemetry.exporter.prometheus import PrometheusMetricReader
    from prometheus_client import start_http_server

    host, port = split_address(listen, "--metrics-listen")
    reader = PrometheusMetricReader(scope_info_enabled=False)
    try:
        start_http_server(port, host or "0.0.0.0")
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"can't listen on {listen} for metrics: {error}") from None
    return reader


def _at_exit(shut_down: Callable[[], object]) -> None:
    """Send what is left, but don't let a collector that is down hold the process."""
    exiting = threading.Event()

    def flush() -> None:
        exiting.wait()
        shut_down()

    def wait() -> None:
        exiting.set()
        thread.join(flush_seconds(os.environ))

    # Started now, since Python starts no thread while it exits.
    thread = threading.Thread(target=flush, name="telemetry-flush", daemon=True)
    thread.start()
    atexit.register(wait)
