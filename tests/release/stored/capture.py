"""Runs a release until it has written every kind of record and frame, and keeps a sample."""

import json
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx

from devengine import SIMULATED_TOKENIZER
from tests.harness import Cluster, Proxy, Worker, http, muster, wait_until
from tests.release.pinned import ROOT
from tests.release.stored.sample import TOKENIZER, Sample, bodies, frames, unpack

# Slow enough that a burst queues in the proxy, and small enough that it evicts blocks.
CONTEXT_FLAGS = ("--prefill-tokens-per-second", 3000, "--cache-blocks", 48, "--dp-size", 2)
USERS, REQUESTS = 12, 48


class Recording:
    """Reads a feed until its publisher ends."""

    def __init__(self, url: str):
        self._bytes = b""
        threading.Thread(target=self._read, args=[url], daemon=True).start()
        wait_until(lambda: frames(self._bytes), f"a snapshot from {url}")

    def until_quiet(self) -> bytes:
        """All of it, up to a heartbeat that is yet to come."""
        before = len(frames(self._bytes))

        def ended():
            whole = frames(self._bytes)
            return whole[before:] and unpack(whole[-1])[0] == "heartbeat" and b"".join(whole)

        return wait_until(ended, "a heartbeat")

    def _read(self, url: str):
        with suppress(httpx.TransportError), http().stream("GET", url) as response:
            for piece in response.iter_raw():
                self._bytes += piece


def capture(source: Path, logs: Path) -> Sample:
    with Cluster(logs) as cluster:
        cluster.source = source
        prefill = cluster.add_worker(
            "context", engine="sglang", flags=CONTEXT_FLAGS, agent=("--label", "zone=a")
        )
        decode = cluster.add_worker("generation", engine="sglang", agent=("--no-kv-events",))
        leaving, dying = (_spare(cluster, agent=True) for _ in range(2))
        parked, evicted = (_spare(cluster, register=False) for _ in range(2))
        cluster.add_monitor("--probe-interval", 0.2)
        proxy = cluster.add_proxy(
            "--silence-timeout", 120, "--worker-urls", parked.url, evicted.url
        )
        wait_until(lambda: len(proxy.worker_ids()) == len(cluster.workers))
        wait_until(lambda: proxy.state()["routing"]["models"]["simulated"]["tokenizer"])
        _ask(proxy, 0)  # So that the snapshots are not empty.
        wait_until(lambda: proxy.state()["routing"]["workers"][prefill.id]["feed_age"])
        recordings = {
            "cache": Recording(f"{prefill.agent.url}/feeds/cache"),
            "load": Recording(f"{proxy.admin.url}/feeds/load"),
        }

        with ThreadPoolExecutor(USERS) as pool:
            list(pool.map(lambda number: _ask(proxy, number), range(1, REQUESTS)))
        _run(cluster, "drain", parked.url)
        leaving.agent.process.terminate()
        dying.process.kill()
        evicted.process.kill()
        wait_until(lambda: len(cluster.etcd.items("muster/evicted/")) == 2)

        decode.inject(stall_after=1)  # The sample ends with a request in flight.
        request = {"model": "simulated", "prompt": "Once upon a time. " * 10, "stream": True}
        with http().stream("POST", f"{proxy.url}/v1/completions", json=request):
            feeds = {name: recording.until_quiet() for name, recording in recordings.items()}
            records = {key: value.decode() for key, value in cluster.etcd.items().items()}
            documents = [records, json.loads(_run(cluster, "status", "--json")), proxy.state()]
    _require_every_field(feeds)
    return Sample(*_anonymous(documents), feeds)


def _spare(cluster: Cluster, **options) -> Worker:
    return cluster.add_worker("aggregated", engine="openai", model="spare", **options)


def _ask(proxy: Proxy, number: int):
    prompt = "A shared opening. " * 8 + f"Question {number}. " * 60
    proxy.complete(prompt, stream=True).raise_for_status()


def _run(cluster: Cluster, *arguments) -> bytes:
    command = muster(*arguments, "--etcd", cluster.etcd.url)
    return subprocess.check_output(command, cwd=cluster.source, timeout=60)


def _require_every_field(feeds: dict[str, bytes]):
    used = {field for report in bodies(feeds["load"]) for field in report}
    assert used >= {"workers", "gone", "routed", "claims"}, used
    ranks = [rank for changes in bodies(feeds["cache"]) for rank in changes["ranks"]]
    assert all(any(rank[field] for rank in ranks) for field in ("stored", "removed"))


def _anonymous(documents: list[dict]) -> list[dict]:
    text = json.dumps(documents).replace(str(SIMULATED_TOKENIZER), TOKENIZER)
    assert str(ROOT) not in text
    assert socket.gethostname() not in text
    return json.loads(text)
