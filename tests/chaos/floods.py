"""Clients that send a proxy more than it can take, beside the ones whose answers are checked."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from devengine.simulated import expected_text
from tests.chaos.load import PATIENCE
from tests.harness import Proxy
from tests.proxy.streams import request_for, stall, text_of, upload

MIB = 1 << 20
BUDGET = 128 * MIB  # The proxies', so that these floods reach it.
STALL_SECONDS = 5


def large(proxy: Proxy):
    """Well-formed, so each is either refused for lack of room or answered rightly."""
    path, body = request_for("Hello", user="a" * 10 * MIB)
    with ThreadPoolExecutor(16) as clients:
        for response in clients.map(lambda _: proxy.post(path, body, timeout=PATIENCE), range(16)):
            assert response.status_code == 429 or text_of(response) == expected_text("Hello", 12)


def refused(proxy: Proxy):
    """Each has to be read whole before it turns out to be wrong."""
    body = json.dumps({"prompt": "a" * 20 * MIB, "n": "many"}).encode()
    with ThreadPoolExecutor(8) as clients:
        responses = clients.map(lambda _: proxy.post("/v1/completions", content=body), range(24))
        assert {response.status_code for response in responses} <= {400, 429}


def stalled(proxy: Proxy):
    with ExitStack() as sockets:
        for _ in range(8):
            stall(sockets, proxy, upload("/health", 128 * MIB, MIB))
            stall(sockets, proxy, upload("/v1/completions", 30 * MIB, 20 * MIB))
        for _ in range(300):
            stall(sockets, proxy, b"POST /v1/completions HTTP/1.1\r\nhost: " + b"a" * 30_000)
        time.sleep(STALL_SECONDS)
        assert proxy.get("/health").is_success
