"""The part of the surface that running processes show: routes, headers, metrics and records."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from tests.harness import Cluster, Process, Service, free_port, http, muster, wait_until
from tests.harness.scrapes import Scrape

SECRET, API_KEY = "the-cluster-secret", "the-api-key"

# Devengines that stand alone, by engine and release. The pair that serves requests is `trtllm`.
DEVENGINES = ("sglang 0.5.4", "sglang 1.0.1", "vllm", "lightllm 1.2")
SERVICES = (
    *("proxy", "proxy admin", "standalone proxy", "standalone proxy admin"),
    *("monitor", "store", "agent", "lightllm agent", "lightllm bridge"),
    *(f"devengine {name}" for name in ("trtllm", *DEVENGINES)),
)
SCRAPED = {
    "proxy": "/prometheus/metrics",
    "proxy admin": "/metrics",
    "agent": "/metrics",
    "monitor": "/metrics",
}
ENUMERATED_LABELS = ("cause", "reason", "role", "state")  # Alerts name their values.

MAX_REQUESTS = 4  # Of the standalone proxy.
NO_SUCH_PATH = "/no-such-path"
REQUEST = {"model": "simulated", "prompt": "Hello there. " * 20, "max_tokens": 4}
TRACEPARENT = f"00-{'1' * 32}-{'2' * 16}-01"  # A valid value for every header that is tried.


def survey(source: Path, candidates: dict, logs: Path) -> dict[str, set[str]]:
    with ExitStack() as stack:
        stage = Stage(source, logs, stack)
        return {
            "headers": {*stage.headers(candidates["headers"]), *stage.refusal_headers()},
            "metrics": set(stage.metrics()),
            "record fields": set(stage.record_fields()),
            "routes": stage.routes(candidates["routes"]),  # Last, since one of them drains.
        }


class Stage:
    """One of every process that listens."""

    def __init__(self, source: Path, logs: Path, stack: ExitStack):
        self._source, self._logs, self._stack = source, logs, stack
        self._cluster = cluster = stack.enter_context(Cluster(logs, secret=SECRET))
        cluster.source = source
        self._services = services = {"store": self._start("store")}
        for name in DEVENGINES:
            engine, *release = name.split()
            flags = ("--simulated", "--engine", engine, *(f"--release={each}" for each in release))
            services[f"devengine {name}"] = self._start("devengine", *flags)
        admin_port = free_port()
        services["standalone proxy"] = standalone = self._start(
            *(
                "proxy",
                "--admin-port",
                admin_port,
                "--serve-cluster-storage",
                "--max-requests",
                MAX_REQUESTS,
            ),
            *("--worker-urls", services["devengine vllm"].url),
        )
        admin_url = f"http://127.0.0.1:{admin_port}"
        services["standalone proxy admin"] = Service(admin_url, standalone.process)
        self._start_cluster()
        for name in ("store", "standalone proxy", *(f"devengine {each}" for each in DEVENGINES)):
            services[name].wait_healthy()

    def _start(self, command: str, *flags) -> Service:
        port = free_port()
        process = Process(
            muster(command, "--port", port, *flags), self._logs, name=command, cwd=self._source
        )
        return Service(f"http://127.0.0.1:{port}", self._stack.enter_context(process))

    def _start_cluster(self):
        cluster = self._cluster
        self._context = prefill = cluster.add_worker("context", register=False)
        self._agentless = cluster.add_worker("generation", record={"source": "static"})
        bridged = cluster.add_worker("context", engine="lightllm", model="other", register=False)
        cluster.add_agents(prefill)
        cluster.add_agents(bridged, flags=("--bridge-timeout", 0.2))  # Its routes wait this long.
        bridge_url = json.loads(cluster.etcd.get(bridged.key))["url"]
        monitor = cluster.add_monitor()
        self._proxy = proxy = cluster.add_proxy("--api-key", API_KEY)
        proxy.headers = {"authorization": f"Bearer {API_KEY}"}
        proxy.wait_healthy()
        wait_until(lambda: cluster.etcd.get("muster/leader") and cluster.etcd.get("muster/epoch"))
        self._services |= {
            "proxy": proxy,
            "proxy admin": proxy.admin,
            "monitor": monitor,
            "agent": prefill.agent,
            "lightllm agent": bridged.agent,
            "lightllm bridge": Service(bridge_url, bridged.agent.process),
            "devengine trtllm": prefill,
        }

    def headers(self, candidates: list[str]):
        names = [e.removeprefix("worker gets ") for e in candidates if e.startswith("worker gets ")]
        sent = dict.fromkeys(names, TRACEPARENT) | self._proxy.headers
        response = self._proxy.post("/v1/completions", REQUEST, headers=sent).raise_for_status()
        received = self._context.stats()["requests"][-1]["headers"]
        yield from (f"worker gets {name}" for name in names if received.get(name) == TRACEPARENT)
        yield from (f"client gets {name}" for name in response.headers if name.startswith("x-"))
        parts = re.findall(r"([\w-]+)=", response.headers.get("x-muster-route", ""))
        yield from (f"client gets x-muster-route with {part}" for part in parts)
        for name, path in SCRAPED.items():
            service = self._services[name]
            if service.get(path).is_success and service.get(path, headers={}).status_code == 401:
                yield f"{name} takes authorization"

    def refusal_headers(self):
        """Those of a 429, while stalled streams take up all the requests that a proxy allows."""
        proxy, worker = self._services["standalone proxy"], self._services["devengine vllm"]
        worker.post("/dev/faults", {"stall_after": 1, "times": MAX_REQUESTS}).raise_for_status()
        url, streamed = f"{proxy.url}/v1/completions", REQUEST | {"stream": True}
        with ExitStack() as streams:
            for _ in range(MAX_REQUESTS):
                streams.enter_context(http().stream("POST", url, json=streamed))
            refusal = proxy.post("/v1/completions", REQUEST)
        if "retry-after" in refusal.headers:
            yield f"client gets retry-after with {refusal.status_code}"
        admin = self._services["standalone proxy admin"]
        wait_until(lambda: admin.get("/state").json()["requests"] == 0)

    def metrics(self):
        """Some series exist only after a request, and after the KV events that it causes."""
        self._proxy.complete("Another prompt. " * 20, stream=True).raise_for_status()
        wait_until(lambda: self._proxy.state()["routing"]["workers"][self._context.id]["feed_age"])
        for service, path in SCRAPED.items():
            for family in Scrape(self._services[service], path).families:
                suffix = "_total" if family.type == "counter" else ""
                name = f"{service}: {family.type} {family.name}{suffix}"
                yield name
                yield from (f"{name}{{{label}}}" for label in _labels(family))

    def record_fields(self):
        """Released processes, and stock TensorRT-LLM proxies, read what later ones write."""
        for prefix in (self._context.key, "muster/proxies/", "muster/leader", "muster/epoch"):
            shown = "trtllm/" if prefix == self._context.key else prefix
            for record in self._cluster.etcd.records(prefix).values():
                yield from (f"{shown}: {field}" for field in record)
                yield f"{shown}: schema is {record.get('schema')}"

    def routes(self, candidates: list[str]) -> set[str]:
        """Each service is asked for one at a time, and some take a second to answer."""

        def of_service(name: str) -> list[str]:
            return [e for e in candidates if e.startswith(f"{name}: ") and self._has_route(e)]

        with ThreadPoolExecutor(4) as pool:
            return {entry for found in pool.map(of_service, SERVICES) for entry in found}

    def _has_route(self, entry: str) -> bool:
        """A route may refuse an empty request, even with a 404, but not as an unknown path does."""
        name, _, request = entry.partition(": ")
        method, template = request.split()
        path = template.format(model="simulated", worker=self._agentless.id, room=1)
        status, text = self._ask(self._services[name], method, path)
        assert status not in (401, 429), f"{entry} was refused before it was routed"
        if status != 404:
            return status not in (307, 405)
        _, unknown = self._ask(self._services[name], method, NO_SUCH_PATH)
        return text != unknown.replace(NO_SUCH_PATH, path)

    def _ask(self, service: Service, method: str, path: str) -> tuple[int, str]:
        """Only a 404's body is read, since feeds and watches never end."""
        body = {} if method in ("POST", "PUT") else None
        with http().stream(method, service.url + path, json=body, headers=service.headers) as reply:
            return reply.status_code, reply.read().decode() if reply.status_code == 404 else ""


def _labels(family):
    """The values in a worker's own series depend on the stage, so only the names count there."""
    for sample in family.samples:
        for label, value in sample.labels.items():
            enumerated = label in ENUMERATED_LABELS and "worker" not in sample.labels
            yield f"{label}={value}" if enumerated else label
