from types import SimpleNamespace

from controlplane.workers import Role
from muster.autoscale.victims import choose
from tests.muster.autoscale.world import worker


def load(active=0, cached=0, breaker="closed"):
    return SimpleNamespace(
        requests=active // 100,
        active_tokens=active,
        backlog_tokens=0,
        cached_tokens=cached,
        breaker=breaker,
    )


def chosen(count, candidates, others=(), loads=None):
    return [each.id for each in choose(count, candidates, [*candidates, *others], loads or {})]


def test_the_faulty_go_first_then_the_cheapest_and_the_last_stays():
    loads = {
        "busy": load(active=50_000),
        "warm": load(cached=100_000),
        "cold": load(active=100, cached=100),
        "faulty": load(active=90_000, breaker="open"),
    }
    workers = [worker(name) for name in ("unknown", *loads)]
    assert chosen(9, workers, loads=loads) == ["faulty", "cold", "warm", "busy"]
    assert chosen(1, workers, loads=loads) == ["faulty"]


def test_the_last_with_an_adapter_stays():
    workers = [worker("a", adapters=("x",)), worker("b", adapters=("x",)), worker("c")]
    assert chosen(2, workers) == ["a", "c"]


def test_a_prefill_workers_last_partner_stays():
    decoders = [worker(name, Role.DECODE, pairing=name[:3]) for name in ("old", "new1", "new2")]
    prefillers = [worker(f"{name}-p", Role.PREFILL, pairing=name) for name in ("old", "new")]
    assert chosen(2, decoders, prefillers) == ["new1"]
