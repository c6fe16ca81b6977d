"""A worker that says exactly what a test tells it to, where the devengine never would."""

import json
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DONE = "data: [DONE]\n\n"
FOR_EVER = 3600.0


def token(text, finish_reason=None):
    choice = {"index": 0, "text": text, "finish_reason": finish_reason}
    return f"data: {json.dumps({'choices': [choice]})}\n\n"


def answer(text):
    return json.dumps({"choices": [{"index": 0, "text": text, "finish_reason": "stop"}]})


@dataclass
class Status:
    """As a script's first step, in place of 200."""

    code: int
    headers: dict = field(default_factory=dict)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.play([self.server.pages.get(self.path, "")], streamed=False)

    def do_POST(self):
        with suppress(OSError, ValueError):
            text = self.rfile.read(int(self.headers["content-length"]))
            body = json.loads(text)
            if self.path.endswith("tokenize") and not self.server.tokenizes:
                self.play([Status(404), ""], streamed=False)
                return
            self.server.received.append(text[:200])
            self.play(self.server.script_for(body), body.get("stream") or "_stream" in self.path)

    def play(self, script, streamed):
        status = Status(200)
        for step in script:
            if isinstance(step, Status):
                status = step
            elif isinstance(step, float):
                self.server.closing.wait(step)
            elif isinstance(step, threading.Event):
                step.wait(60)
            elif not self.server.closing.is_set():
                status = status and self.begin(status, streamed)
                self.wfile.write(step if isinstance(step, bytes) else step.encode())

    def begin(self, status, streamed):
        self.send_response(status.code)
        kind = "text/event-stream" if streamed else "text/plain"
        for header in ({"content-type": kind} | status.headers).items():
            self.send_header(*header)
        self.end_headers()

    def log_message(self, *_):
        pass


class Scripted(ThreadingHTTPServer):
    """`script_for(body)` gives an answer's steps: text to write, or seconds or an event to await.

    A `GET` is answered from `pages`, or with an empty 200. `/tokenize` is missing, unless it
    `tokenizes`.
    """

    request_queue_size = 1024

    def __init__(self, script_for, *, pages=None, tls=None, tokenizes=False):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script_for = script_for
        self.tokenizes = tokenizes
        self.pages = pages or {}
        self.received = []  # The start of each body.
        self.closing = threading.Event()
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.id = f"scripted-{self.server_port}"
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"

    def join(self, cluster, **record):
        """Register, by default as an aggregated worker, and wait until the proxies know."""
        usual = {"schema": 1, "server_role": "AGGREGATED", "engine": "vllm", "model": "simulated"}
        cluster.etcd.put(f"trtllm/{self.id}", usual | {"url": self.url} | record)
        for proxy in (each for each in cluster.proxies if each.process.running):
            proxy.wait_for(self)
        return self

    def leave(self, cluster):
        cluster.etcd.delete(f"trtllm/{self.id}")
        for proxy in (each for each in cluster.proxies if each.process.running):
            proxy.wait_without(self)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,)).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()
