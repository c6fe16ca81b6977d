"""Servers that answer as engines do, in the shapes of upstream's source."""

import json
import threading
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from controlplane.detection import Hints, detect
from controlplane.detection.launch import CommandLine
from controlplane.net.serving import control_client

DATA = Path(__file__).parent / "data"  # Recorded from vLLM 0.32.0.


def _recorded(name):
    return json.loads((DATA / name).read_text())["response"]["body"]


VLLM = {
    "/v1/models": _recorded("models.json"),
    "/kv_event_sources": _recorded("kv-event-sources.json"),
    "/metrics": (DATA / "metrics.txt").read_text(),
    "/version": {"version": "0.32.0"},
}
PLAIN_VLLM = VLLM | {
    "/metrics": "\n".join(line for line in VLLM["/metrics"].splitlines() if "nixl" not in line)
}
OLD_SGLANG = {
    "disaggregation_mode": "prefill",
    "disaggregation_bootstrap_port": 8998,
    "disaggregation_transfer_backend": "nixl",
    "version": "0.5.4",
    "served_model_name": "m",
    "model_path": "/models/m",
    "dp_size": 2,
    "page_size": 1,
    "max_total_num_tokens": 9000,
    "api_key": "sk-private",
    "kv_events_config": '{"publisher": "zmq", "replay_endpoint": "tcp://*:5600"}',
}


def listing(owner, *names, adapters=(), root="/models/m"):
    cards = [{"id": name, "owned_by": owner, "root": root, "parent": None} for name in names]
    cards += [{"id": name, "owned_by": owner, "parent": names[0]} for name in adapters]
    return {"object": "list", "data": cards}


def sglang(**server_info):
    reported = OLD_SGLANG | {"dp_size": 1, "kv_events_config": None} | server_info
    current = {name: reported[name] for name in ("model_path", "disaggregation_mode")}
    return {
        "/v1/models": listing("sglang", "m"),
        "/server_info": reported,
        "/model_info": current | {"weight_version": "default"},
    }


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        answer = self.server.routes.get(path, 404)
        self.server.asked[path] += 1
        self._send(answer)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if answer := self.server.routes.get(self.path):
            self.server.posts.append((self.headers, body))
        self._send(answer(body) if answer else 404)

    def _send(self, answer):
        status, answer = (answer, {"detail": "no"}) if isinstance(answer, int) else (200, answer)
        text = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
        with suppress(OSError):
            self.send_response(status)
            kind = "text/event-stream" if text.startswith(b"data:") else "application/json"
            self.send_header("content-type", kind)
            self.send_header("content-length", len(text))
            self.end_headers()
            self.wfile.write(text)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    """A route's value is its JSON, its text, or an error status. A POST's makes one of those."""

    request_queue_size = 64

    def __init__(self, routes):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.routes = {"/health": ""} | routes
        self.asked = Counter()
        self.posts = []  # The headers and the body of each.
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,)).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


async def info_from(routes, engine=None, command=(), **hints):
    async with control_client(None) as client:
        with Server(routes) as server:
            given = Hints(command=CommandLine(command), **hints)
            return await detect(client, server.url, engine, given)
