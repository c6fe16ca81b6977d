"""One proxy and a few engines for many tests, each of which gets its own incarnations."""

import itertools

from tests.harness import Cluster, Worker

ROLES = ("context", "generation", "aggregated", "any")
PROXY_FLAGS = ("--router", "round_robin", "--wait-for-worker", 0.5, "--silence-timeout", 2)


class Stage:
    def __init__(self, cluster: Cluster):
        self.cluster = cluster
        self.proxy = cluster.add_proxy(*PROXY_FLAGS)
        self._engines: dict[tuple, list[Worker]] = {}
        self._cast: list[Worker] = []
        self._serial = itertools.count()

    def cast(self, engine="trtllm", *, flags=(), record=None, **counts) -> list[Worker]:
        """Register workers, by default one pair. They come in the order of `ROLES`."""
        counts = counts or {"context": 1, "generation": 1}
        workers = [
            self._incarnate(worker, record or {})
            for role in ROLES
            if role in counts
            for worker in self._pool(engine, role, tuple(flags))[: counts[role]]
        ]
        self._cast += workers
        self.cluster.register(*workers)
        return workers

    def move(self, worker, url):
        """Have the proxies reach a worker at another address, under a new id."""
        self.cluster.etcd.delete(worker.key)
        self.proxy.wait_without(worker)
        worker.id += "-moved"
        worker.record["url"] = url
        self.cluster.register(worker)

    def strike(self):
        """Check that nothing is left open, and clear the stage."""
        try:
            self.cluster.assert_idle()
            assert sum(worker.since("misused") for worker in self._cast) == 0
            assert "Traceback" not in self.proxy.process.log
        finally:
            for worker in self._cast:
                worker.inject()
                self.cluster.etcd.delete(worker.key)
            self.proxy.wait_without(*self._cast)
            self._cast = []

    def _pool(self, engine, role, flags):
        if (engine, role, flags) not in self._engines:
            self._engines[engine, role, flags] = self.cluster.add_workers(
                role, 2, engine=engine, flags=flags, register=False
            )
        return self._engines[engine, role, flags]

    def _incarnate(self, worker, record):
        fresh = Incarnation(
            worker.url,
            worker.process,
            id=f"{worker.id}-{next(self._serial)}",
            record=worker.record | {"max_model_len": 131_072} | record,
        )
        fresh.baseline = fresh.stats()
        return fresh


class Incarnation(Worker):
    baseline: dict

    def since(self, counter: str) -> int:
        """How much a counter of the engine's has grown during this test."""
        return self.stats()[counter] - self.baseline[counter]

    def last_request(self, path="/v1/") -> dict:
        return [seen for seen in self.stats()["requests"] if seen["path"].startswith(path)][-1]
