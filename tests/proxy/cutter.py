"""Stands before any engine, ours or a real one, and breaks off its streams after chosen events."""

import threading
from collections import deque
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from tests.harness.waiting import TIMEOUT


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # Its chunks show that an answer was cut, as a real death does.

    def do_GET(self):
        cutter, body = self.server, self.rfile.read(int(self.headers["content-length"] or 0))
        headers = {name: value for name, value in self.headers.items() if name.lower() != "host"}
        request = {"url": cutter.worker_url + self.path, "headers": headers, "content": body}
        self.close_connection = True
        if cutter.tokenizer_faults and self.path.endswith("tokenize"):
            cutter.tokenizer_faults -= 1
            self.send_error(500)
            return
        with suppress(OSError, httpx.HTTPError), cutter.client.stream(self.command, **request) as r:
            self.send_response(r.status_code)
            self.send_header("content-type", kind := r.headers.get("content-type", "text/plain"))
            self.send_header("transfer-encoding", "chunked")
            self.send_header("connection", "close")
            self.end_headers()
            for piece in self.events(r) if kind.startswith("text/event-stream") else r.iter_bytes():
                self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece))
            self.wfile.write(b"0\r\n\r\n")

    def do_POST(self):
        self.do_GET()

    def events(self, reply):
        cutter = self.server
        limit = cutter.cuts.popleft() if cutter.cuts else None
        cutter.streams.append(passed := [])
        for line in filter(None, reply.iter_lines()):
            if len(passed) == limit:
                cutter.made += 1
                cutter.at_cut()
            passed.append(line)
            yield f"{line}\n\n".encode()

    def log_message(self, *_):
        pass


def _hang_up():
    raise ConnectionAbortedError


class Cutter(ThreadingHTTPServer):
    def __init__(self, worker_url):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.worker_url = worker_url
        self.client = httpx.Client(
            timeout=TIMEOUT, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0)
        )
        self.tokenizer_faults = 0  # So many requests to tokenize or detokenize will fail.
        self.cut_after()

    def cut_after(self, *events, instead=_hang_up):
        """Cut the next streams, each after that many events, and start a new record.

        With `instead`, a stream is only held up there for as long as that call takes.
        """
        self.at_cut = instead
        self.cuts = deque(events)
        self.made = 0  # A stream that is shorter than its cut is not counted.
        self.streams = []  # The events that each has passed.

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,)).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
        self.client.close()
