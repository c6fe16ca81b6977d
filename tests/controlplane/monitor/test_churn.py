"""What monitors and agents keep once a thousand members have come and gone."""

import gc
import logging
import secrets

from controlplane.health.rules import Timing
from controlplane.monitor import planning
from controlplane.monitor.history import Event
from controlplane.registry import records
from controlplane.registry.cluster_view import ReplicaTracker
from controlplane.store import Put, keys
from controlplane.store.memory import MemoryStore
from controlplane.workers import Replica, Role, Source, Worker
from tests.harness import eventually, free_port

ROUNDS, AT_ONCE = 5, 200


def mentions(mark: str) -> int:
    """How many strings with `mark` in them are held, other than by the bounded history."""
    gc.collect()
    found, seen = set(), set()
    holders = [holder for holder in gc.get_objects() if type(holder) is not Event]
    while holders:
        holder = holders.pop()
        for part in [*gc.get_referents(holder), *(holder if type(holder) is dict else ())]:
            if type(part) is str and mark in part and part != mark:
                found.add(part)
            elif type(part) in (dict, tuple) and not gc.is_tracked(part) and id(part) not in seen:
                seen.add(id(part))
                holders.append(part)
    return len(found)


def members(mark: str, port: int) -> dict[str, Put]:
    """Workers and proxies at addresses where nothing listens."""
    writes = {}
    for number in range(AT_ONCE):
        name, url = f"{mark}-{secrets.token_hex(4)}", f"http://127.0.1.{number + 1}:{port}"
        worker = Worker(id=name, url=url, role=Role.PREFILL, source=Source.STATIC)
        writes[keys.WORKERS + name] = Put(records.encode_worker(worker))
        writes[keys.REPLICAS + name] = Put(records.encode(Replica(id=name, url=url, admin_url=url)))
    return writes


async def test_nothing_is_kept_of_workers_and_proxies_that_have_gone(
    stack, background, start_monitor, caplog, monkeypatch
):
    for pause in ("SAMPLE_SECONDS", "MIN_PAUSE"):  # So that even a short term sees the proxies.
        monkeypatch.setattr(planning, pause, 0.1)
    caplog.set_level(logging.CRITICAL)  # Captured records would hold the ids.
    gc.freeze()  # Or every search would also walk all that earlier tests have left.
    stack.callback(gc.unfreeze)
    store, mark, port = (
        await stack.enter_async_context(MemoryStore()),
        secrets.token_hex(4),
        free_port(),
    )
    monitors = [start_monitor(store, timing=Timing(interval=0.3)) for _ in range(2)]
    tracker = ReplicaTracker(store, None)
    background(tracker.run())
    await stack.enter_async_context(tracker.open())

    async def delete(prefix):
        await store.commit(dict.fromkeys((await store.read([prefix])).entries))

    for round_ in range(ROUNDS):
        await store.commit(members(mark, port))
        await eventually(lambda: any(len(m.reachability.cut_off) == AT_ONCE for m in monitors))
        assert round_ or mentions(mark) >= AT_ONCE
        await delete(keys.REPLICAS)
        if round_ % 2:  # With no proxy left to ask, they are evicted.
            await eventually(lambda: not monitors[0].membership.workers)
        await delete(keys.WORKERS)
        await delete(keys.EVICTED)
        await eventually(lambda: not any(m.reachability.cut_off for m in monitors))

    # A loop that waits for its next step may still hold one of the last round's.
    await store.commit({keys.REPLICAS + "last": Put(b"{}")})
    await eventually(lambda: mentions(mark) == 0, timeout=10)
