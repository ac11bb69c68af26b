"""Reads OpenTelemetry's standard environment variables. A faulty one is logged and ignored."""

import logging
from collections.abc import Mapping
from typing import Literal

log = logging.getLogger(__name__)

Signal = Literal["TRACES", "METRICS"]
GRPC, HTTP, CONSOLE, PROMETHEUS = "grpc", "http/protobuf", "console", "prometheus"
_NAMES = {"TRACES": ("otlp", CONSOLE, "none"), "METRICS": ("otlp", PROMETHEUS, CONSOLE, "none")}


def disabled(environ: Mapping[str, str]) -> bool:
    return environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"


def exporters(signal: Signal, environ: Mapping[str, str]) -> list[str]:
    """Return the exporters, OTLP by its protocol. Unlike OpenTelemetry's, the default is none."""
    if disabled(environ):
        return []
    variable = f"OTEL_{signal}_EXPORTER"
    default = "otlp" if _otlp(signal, "ENDPOINT", environ) else "none"
    given = (environ.get(variable, "").strip() or default).lower().split(",")
    chosen = []
    for name in dict.fromkeys(map(str.strip, given)):
        if name not in _NAMES[signal]:
            log.warning("ignoring %r in %s: it takes %s", name, variable, ", ".join(_NAMES[signal]))
        elif name != "none":
            chosen.append(_protocol(signal, environ) if name == "otlp" else name)
    return chosen


def flush_seconds(environ: Mapping[str, str]) -> float:
    """How long an exit may wait for the last export."""
    given = environ.get("OTEL_BSP_EXPORT_TIMEOUT", "")
    return min(int(given) / 1000, 3600) if given.isdecimal() else 2


def prometheus_address(environ: Mapping[str, str]) -> str:
    host = environ.get("OTEL_EXPORTER_PROMETHEUS_HOST") or "localhost"
    port = environ.get("OTEL_EXPORTER_PROMETHEUS_PORT") or "9464"
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _otlp(signal: Signal, setting: str, environ: Mapping[str, str]) -> str:
    own = environ.get(f"OTEL_EXPORTER_OTLP_{signal}_{setting}")
    return (own or environ.get(f"OTEL_EXPORTER_OTLP_{setting}", "")).strip()


def _protocol(signal: Signal, environ: Mapping[str, str]) -> str:
    if (given := _otlp(signal, "PROTOCOL", environ)) in (GRPC, HTTP):
        return given
    # SDKs disagree on the default, but a collector's usual ports don't.
    usual = GRPC if _otlp(signal, "ENDPOINT", environ).rstrip("/").endswith(":4317") else HTTP
    if given:
        log.warning("the OTLP protocol is %s or %s, not %r; using %s", GRPC, HTTP, given, usual)
    return usual
