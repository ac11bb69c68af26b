import json
import logging
import socket
import subprocess
import sys

import pytest

from hyperfed.errors import ConfigError
from hyperfed.telemetry import metrics
from hyperfed.telemetry.environment import exporters
from hyperfed.telemetry.logs import JsonFormatter

ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT"
HTTP, GRPC = "http/protobuf", "grpc"


@pytest.mark.parametrize(
    ("environ", "traces", "pushed"),
    [
        ({}, [], []),
        ({ENDPOINT: "", "OTEL_SERVICE_NAME": "x"}, [], []),
        ({ENDPOINT: "http://c:4318"}, [HTTP], [HTTP]),
        ({ENDPOINT: "http://c:4317/"}, [GRPC], [GRPC]),
        ({ENDPOINT: "http://c", "OTEL_EXPORTER_OTLP_METRICS_PROTOCOL": GRPC}, [HTTP], [GRPC]),
        ({"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "http://c/v1/traces"}, [HTTP], []),
        ({ENDPOINT: "http://c", "OTEL_METRICS_EXPORTER": "none"}, [HTTP], []),
        ({"OTEL_TRACES_EXPORTER": "OTLP, console"}, [HTTP, "console"], []),
        ({ENDPOINT: "http://c", "OTEL_SDK_DISABLED": "True"}, [], []),
    ],
)
def test_only_what_is_configured_is_exported(environ, traces, pushed):
    assert (exporters("TRACES", environ), exporters("METRICS", environ)) == (traces, pushed)


def test_a_faulty_variable_is_named_and_ignored(caplog):
    environ = {"OTEL_TRACES_EXPORTER": "zipkin,otlp", "OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}
    assert exporters("TRACES", environ) == [HTTP]
    assert "'zipkin' in OTEL_TRACES_EXPORTER" in caplog.text
    assert "not 'http/json'" in caplog.text


def test_metrics_that_cannot_be_served_are_an_error(monkeypatch):
    with pytest.raises(ConfigError, match="--metrics-listen '9090' is not an address"):
        metrics.start("test", "9090")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(ConfigError, match=f"can't listen on {address} for metrics"):
            metrics.start("test", address)
        monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
        with pytest.raises(ConfigError, match="OTEL_SDK_DISABLED"):
            metrics.start("test", address)
    assert not metrics.enabled()


def test_a_record_with_a_traceback_is_one_line():
    fault = ValueError("two\nlines")
    record = logging.LogRecord(
        "a", logging.ERROR, "", 0, "of %s", ("\udcff",), (ValueError, fault, None)
    )
    line = JsonFormatter("hub").format(record)
    assert line.isascii()
    assert "\n" not in line
    assert json.loads(line)["exception"] == "ValueError: two\nlines"


def test_opentelemetry_is_not_imported_unless_configured():
    program = """
import sys, hyperfed_agent.agent, hyperfed_services.server.main
from hyperfed.telemetry import metrics, tracing
tracing.join(), metrics.start("test", "")
with tracing.span("unseen"):
    print(sorted({"opentelemetry", "prometheus_client"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", program], env={}, text=True) == "[]\n"
