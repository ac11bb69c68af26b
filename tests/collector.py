"""Runs an OTLP collector on loopback, for gRPC and HTTP, and scrapes Prometheus metrics."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import grpc
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics_pb
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as trace_pb
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import (
    add_TraceServiceServicer_to_server,
)
from prometheus_client.parser import text_string_to_metric_families


class Span(NamedTuple):
    service: str
    name: str
    trace: str
    id: str
    parent: str
    start: float
    end: float
    failed: bool
    attributes: dict


def _plain(value):
    given = getattr(value, value.WhichOneof("value"))
    return list(map(_plain, given.values)) if value.HasField("array_value") else given


def _attributes(holder):
    return {pair.key: _plain(pair.value) for pair in holder.attributes}


class Collector:
    def __init__(self):
        self.spans, self.metric_names = [], set()
        collector = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                if self.path == "/v1/traces":
                    collector.Export(trace_pb.ExportTraceServiceRequest.FromString(body))
                else:
                    collector._take_metrics(metrics_pb.ExportMetricsServiceRequest.FromString(body))
                self.send_response(200)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._grpc = grpc.server(ThreadPoolExecutor(1))
        add_TraceServiceServicer_to_server(self, self._grpc)
        self.http_url = f"http://127.0.0.1:{self._http.server_port}"
        self.grpc_url = f"http://127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.05,), daemon=True).start()
        self._grpc.start()
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()
        self._grpc.stop(None)

    def Export(self, request, context=None):
        for source in request.resource_spans:
            service = _attributes(source.resource)["service.name"]
            for span in (span for scope in source.scope_spans for span in scope.spans):
                ids = (part.hex() for part in (span.trace_id, span.span_id, span.parent_span_id))
                times = span.start_time_unix_nano / 1e9, span.end_time_unix_nano / 1e9
                failed = span.status.code == span.status.STATUS_CODE_ERROR
                self.spans.append(Span(service, span.name, *ids, *times, failed, _attributes(span)))
        return trace_pb.ExportTraceServiceResponse()

    def _take_metrics(self, request):
        scopes = (scope for source in request.resource_metrics for scope in source.scope_metrics)
        self.metric_names |= {metric.name for scope in scopes for metric in scope.metrics}

    def trace(self, trace_id):
        """Its spans by name."""
        return {span.name: span for span in self.spans if span.trace == trace_id}


class Scrape:
    def __init__(self, address):
        connection = HTTPConnection(address, timeout=30)
        try:
            connection.request("GET", "/metrics")
            self.text = connection.getresponse().read().decode()
        finally:
            connection.close()
        families = text_string_to_metric_families(self.text)
        self.samples = [sample for family in families for sample in family.samples]

    def __call__(self, name, **labels):
        """The sum of the samples of `hyperfed_NAME` with these labels, or None if there is none."""
        named = (sample for sample in self.samples if sample.name == f"hyperfed_{name}")
        values = [sample.value for sample in named if labels.items() <= sample.labels.items()]
        return sum(values) if values else None
