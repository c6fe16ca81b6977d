"""Stands in for a release's processes, by serving again what they sent."""

import json
import re
import threading
from collections import defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from devengine import SIMULATED_TOKENIZER
from tests.harness import free_port
from tests.release.stored.sample import TOKENIZER, Sample, frames

ADDRESS = re.compile(r"(?<=http://127\.0\.0\.1:)\d+")
HEARTBEAT_SECONDS = 1.0


class Replay:
    """`sample` is the one given, with every URL moved to a port that is reserved for this test."""

    def __init__(self, recorded: Sample):
        ports = defaultdict(free_port)
        text = json.dumps([recorded.records, recorded.status, recorded.state])
        text = ADDRESS.sub(lambda port: str(ports[port[0]]), text)
        text = text.replace(TOKENIZER, str(SIMULATED_TOKENIZER))
        self.sample = Sample(*json.loads(text), recorded.feeds)
        self.closed = threading.Event()
        self._servers: list[ThreadingHTTPServer] = []

    def serve(self, url: str):
        server = ThreadingHTTPServer(("127.0.0.1", int(ADDRESS.search(url)[0])), _Handler)
        server.replay = self
        self._servers.append(server)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()

    def close(self):
        self.closed.set()
        for server in self._servers:
            server.shutdown()
            server.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        sample = self.server.replay.sample
        if feed := sample.feeds.get(self.path.removeprefix("/feeds/")):
            self._stream(feed)
        elif self.path in ("/health", "/state"):
            body = json.dumps(sample.state).encode() if self.path == "/state" else b""
            self.send_response(200)
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)
        else:
            self.send_error(404)

    def do_POST(self):
        self.send_error(404)

    def _stream(self, feed: bytes):
        """The recording, and then its closing heartbeat over and over."""
        self.close_connection = True
        self.send_response(200)
        self.send_header("content-type", "application/vnd.muster.feed")
        self.end_headers()
        self.wfile.write(feed)
        while not self.server.replay.closed.wait(HEARTBEAT_SECONDS):
            self.wfile.write(frames(feed)[-1])

    def log_message(self, *_):
        pass
