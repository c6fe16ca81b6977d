"""The members of a test cluster, as a test sees them."""

import re
from dataclasses import dataclass, field
from functools import cache

import httpx

from tests.harness.process import Process
from tests.harness.waiting import TIMEOUT, wait_until


@cache
def http() -> httpx.Client:
    """A client that keeps no connection, so that it adds nothing to a process's descriptors."""
    limits = httpx.Limits(max_keepalive_connections=0)
    return httpx.Client(trust_env=False, verify=False, timeout=TIMEOUT, limits=limits)


@dataclass(eq=False)
class Service:
    url: str
    process: Process = field(repr=False)
    headers: dict[str, str] = field(default_factory=dict, repr=False)  # Its key or secret.

    @property
    def port(self) -> int:
        return httpx.URL(self.url).port

    def get(self, path: str, **options) -> httpx.Response:
        return http().get(self.url + path, **{"headers": self.headers} | options)

    def post(self, path: str, body=None, **options) -> httpx.Response:
        return http().post(self.url + path, json=body, **{"headers": self.headers} | options)

    def wait_healthy(self, timeout=TIMEOUT):
        self.process.wait_until(lambda: self.get("/health").is_success, timeout=timeout)

    def openai(self, api_key="unused", *, asynchronous=False):
        """The official client, without the retries that would hide a failure."""
        import openai  # Takes a second, which most tests need not pay.

        client = openai.AsyncOpenAI if asynchronous else openai.OpenAI
        return client(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0, timeout=TIMEOUT)

    def anthropic(self, api_key="unused", *, asynchronous=False):
        """Likewise Anthropic's."""
        import anthropic

        client = anthropic.AsyncAnthropic if asynchronous else anthropic.Anthropic
        return client(base_url=self.url, api_key=api_key, max_retries=0, timeout=TIMEOUT)


@dataclass(eq=False, kw_only=True)
class Worker(Service):
    """A devengine. Workers that were added together share a process."""

    id: str
    record: dict = field(repr=False)  # What `Cluster.register` writes for it.
    agent: Service | None = None
    bridge_port: int | None = None  # Where a LightLLM prefill or decode worker dials its agent.

    @property
    def key(self) -> str:
        return f"trtllm/{self.id}"

    def stats(self) -> dict:
        return self.get("/dev/stats").raise_for_status().json()

    def inject(self, **faults):
        """Replace the worker's faults with these; none clears them."""
        response = self.post("/dev/faults", faults)
        assert response.is_success, response.text


@dataclass(eq=False, kw_only=True)
class Proxy(Service):
    admin: Service

    def state(self) -> dict:
        return self.admin.get("/state").raise_for_status().json()

    def is_informed(self, replicas: int) -> bool:
        """Whether it has its tokenizers, the KV events of whatever prefills, and its peers."""
        routing = self.state()["routing"]
        prefill = [each for each in routing["workers"].values() if each["role"] != "generation"]
        return (
            all(model["tokenizer"] for model in routing["models"].values())
            and all(worker["feed"] != "down" for worker in prefill)
            and len(routing["peers"]) == replicas - 1
        )

    def worker_ids(self) -> set[str]:
        pools = self.get("/cluster_info").raise_for_status().json()["current_workers"]
        return {worker["worker_id"] for pool in pools.values() for worker in pool}

    def wait_for(self, *workers: Worker):
        ids = {worker.id for worker in workers}
        wait_until(lambda: ids <= self.worker_ids(), f"{self.url} to know {sorted(ids)}")

    def wait_without(self, *workers: Worker):
        ids = {worker.id for worker in workers}
        wait_until(lambda: not ids & self.worker_ids(), f"{self.url} to drop {sorted(ids)}")

    def complete(self, prompt="Hello", **fields) -> httpx.Response:
        body = {"model": "simulated", "prompt": prompt, "max_tokens": 4}
        return self.post("/v1/completions", body | fields)

    def chat(self, messages, **fields) -> httpx.Response:
        body = {"model": "simulated", "messages": messages, "max_tokens": 4}
        return self.post("/v1/chat/completions", body | fields)


@dataclass(frozen=True)
class Route:
    """A response's `x-muster-route` header. Workers are ids, with `@rank` if they have ranks."""

    context: str | None = None
    generation: str | None = None
    aggregated: str | None = None
    predicted_hit: int = 0
    prompt: int = 0

    @classmethod
    def of(cls, response) -> "Route":
        parts = dict(re.findall(r"([\w-]+)=([^;]+)", response.headers["x-muster-route"]))
        return cls(
            context=parts.get("context"),
            generation=parts.get("generation"),
            aggregated=parts.get("aggregated"),
            predicted_hit=int(parts.get("predicted-hit", 0)),
            prompt=int(parts.get("prompt", 0)),
        )
