"""Real engines as the workers of a test cluster."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.harness import Cluster, Proxy, Route, Worker, wait_until
from tests.real.engines import MODEL, START_TIMEOUT


@contextmanager
def serving(cluster: Cluster, workers: list[Worker], weights: Path) -> Iterator[None]:
    """Give each worker an agent once it has started, and end them all afterwards."""
    with ExitStack() as stack:
        for worker in workers:
            stack.enter_context(worker.process)
        for worker in workers:
            worker.wait_healthy(START_TIMEOUT)
        cluster.workers += workers
        cluster.add_agents(*workers, flags=("--tokenizer", weights))
        yield


def add_proxy(cluster: Cluster, *flags) -> Proxy:
    """One that has loaded the model's tokenizer, and so can predict hits."""
    proxy = cluster.add_proxy(*flags)
    wait_until(lambda: proxy.state()["routing"]["models"][MODEL]["tokenizer"])
    return proxy


def cached_tokens(proxy: Proxy) -> int:
    """How many all the workers hold, according to the feeds that this proxy has read."""
    workers = proxy.state()["routing"]["workers"].values()
    ranks = (rank for worker in workers for rank in worker["ranks"])
    return sum(rank["cached_blocks"] * rank["block_tokens"] for rank in ranks)


def hits(response) -> tuple[int, int]:
    """The cache hit that the proxy predicted, and the one that the engine reported."""
    reported = response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
    return Route.of(response).predicted_hit, reported
