"""An OTLP receiver for both transports, on OpenTelemetry's own protocol definitions."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

from tests.harness import wait_until


class Receiver(service.TraceServiceServicer):
    def __init__(self):
        self.exports = []
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.receiver = self
        self._grpc = grpc.server(ThreadPoolExecutor(1))
        service.add_TraceServiceServicer_to_server(self, self._grpc)
        self.http_url = f"http://127.0.0.1:{self._http.server_port}"
        self.grpc_url = f"grpc://127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}"

    def __enter__(self):
        self._grpc.start()
        threading.Thread(target=self._http.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._grpc.stop(None)
        self._http.shutdown()
        self._http.server_close()

    def Export(self, request, context=None):  # noqa: N802 (gRPC's name for it)
        self.exports.append(request)
        return messages.ExportTraceServiceResponse()

    def spans(self):
        resources = [resource for export in self.exports for resource in export.resource_spans]
        return [span for r in resources for scope in r.scope_spans for span in scope.spans]

    def trace_of(self, response):
        """The span of the request that got `response`, and its children by name."""
        request_id = response.headers["x-request-id"]
        [root] = wait_until(
            lambda: [
                s for s in self.spans() if attributes(s).get("muster.request_id") == request_id
            ]
        )
        return root, {s.name: s for s in self.spans() if s.parent_span_id == root.span_id}


def attributes(span) -> dict:
    return {pair.key: _plain(pair.value) for pair in span.attributes}


def _plain(value):
    value = getattr(value, value.WhichOneof("value"))
    return [_plain(item) for item in value.values] if hasattr(value, "values") else value


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        if (self.path, self.headers["content-type"]) != ("/v1/traces", "application/x-protobuf"):
            self.send_error(404)
            return
        self.server.receiver.Export(messages.ExportTraceServiceRequest.FromString(body))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass
