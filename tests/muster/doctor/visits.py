"""Runs `muster doctor`, and makes a sound worker look broken."""

import json
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from tests.harness import http, muster


def doctor(*flags, timeout=170):
    command = muster("doctor", *flags)
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, check=False)


class Visit:
    """One run with `--json`."""

    def __init__(self, cluster, *flags, **options):
        done = doctor("--etcd", cluster.etcd.url, "--json", *flags, **options)
        assert not done.stderr
        self.status = done.returncode
        self.report = json.loads(done.stdout)
        self.checks = {worker["url"]: worker["checks"] for worker in self.report["workers"]}

    def having(self, result: str, url: str) -> dict[str, dict]:
        checks = self.checks[url]
        return {name: check for name, check in checks.items() if check["result"] == result}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(http().get(self.server.target + self.path), None)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        body = self.server.on_request(body)
        self.answer(http().post(self.server.target + self.path, json=body), body)

    def answer(self, reply: httpx.Response, body: dict | None):
        content = reply.content
        if reply.is_success and body and "max_tokens" in body and not body.get("stream"):
            whole = reply.json()
            self.server.on_answer(whole)
            content = json.dumps(whole).encode()
        with suppress(OSError):
            self.send_response(reply.status_code)
            self.send_header("content-type", reply.headers.get("content-type", "text/plain"))
            self.send_header("content-length", str(len(content)))
            self.send_header("connection", "close")
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *_):
        pass


class Meddler(ThreadingHTTPServer):
    """Before a worker. `on_request` gives the body to send, and `on_answer` alters a whole one."""

    def __init__(self, target: str, on_request=lambda body: body, on_answer=lambda answer: None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.on_request, self.on_answer = target, on_request, on_answer
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
