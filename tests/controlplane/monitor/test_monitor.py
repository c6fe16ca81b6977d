"""Monitors in this process, on a real etcd, probing real sockets."""

import asyncio
import time

import pytest
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.routing import Route

from controlplane.feeds import Feed
from controlplane.feeds.activity import Activity
from controlplane.feeds.load import LOAD_FEED_PATH, LoadReport, WorkerLoad
from controlplane.health.rules import ProbeResult, Timing
from controlplane.monitor.caches import CacheReaders
from controlplane.monitor.evictions import Evictor
from controlplane.monitor.upkeep import RECOVERY_LIMIT
from controlplane.net import serving
from controlplane.registry import parking, records
from controlplane.registry.records import Eviction
from controlplane.registry.registration import (
    Registration,
    announce,
    register_agentless,
    set_agentless_state,
)
from controlplane.registry.view import Departure
from controlplane.store import Put
from controlplane.store.memory import MemoryStore
from controlplane.workers import Replica, Source, State
from tests.controlplane.props import Engine, cluster_record, stock_record
from tests.harness import Etcd, eventually


@pytest.fixture
async def monitor(etcd, store, start_monitor):
    monitor = start_monitor(store, cluster_name="")
    await eventually(lambda: monitor.election.leading and etcd.get("muster/epoch"))
    return monitor


@pytest.fixture
async def follower(store, follow):
    return await follow(store, cluster_name="")


def story(monitor):
    return [(event.worker, event.kind) for event in monitor.history.events]


@pytest.mark.parametrize(
    ("reply", "reason"), [(None, ProbeResult.SILENT), (Engine.UNWELL, ProbeResult.UNWELL)]
)
async def test_a_leased_worker_is_evicted_and_its_agent_is_told_why(
    etcd, store, engine, monitor, follower, background, reply, reason
):
    registered = background(Registration(store, engine.worker("w")).run())
    await follower.sees("w")
    engine.reply = reply

    assert (await registered).reason == reason
    await eventually(lambda: follower.departures == [("w", Departure.EVICTED)])
    assert etcd.items("trtllm/") == {}


async def test_a_stock_worker_is_evicted_and_then_restored_byte_for_byte(
    etcd, engine, monitor, follower
):
    etcd.put("trtllm/w", record := stock_record(engine.url, signature="sha256=é"))
    await engine.probed(1)

    engine.kill()
    await eventually(lambda: ("w", Departure.EVICTED) in follower.departures)
    assert etcd.records("muster/evicted/")["w"]["reason"] == ProbeResult.REFUSED
    assert etcd.get("trtllm/w") is None

    await engine.start()
    await follower.sees("w")
    assert (etcd.get("trtllm/w"), etcd.items("muster/evicted/")) == (record, {})


@pytest.mark.parametrize("lease_survives", [True, False])
async def test_a_disagg_cluster_worker_returns_on_its_own_lease_or_not_at_all(
    etcd, store, engine, monitor, follower, lease_survives
):
    key, lease = "/trtllm-disagg//workers/w", await store.grant(60)
    engine.reply = Engine.UNWELL
    await store.commit({key: Put(cluster_record(engine.host, engine.port), lease)})
    await eventually(lambda: etcd.get("muster/evicted/w"))
    if not lease_survives:
        await store.revoke(lease)

    engine.reply = Engine.WELL

    await eventually(lambda: not etcd.get("muster/evicted/w"))
    entry = await store.get(key)
    assert (entry and entry.lease) == (lease if lease_survives else None)


async def test_a_static_worker_is_evicted_and_restored_without_etcd(
    stack, engine, start_monitor, follow
):
    store = await stack.enter_async_context(MemoryStore())
    await register_agentless(store, engine.worker("w", source=Source.STATIC))
    follower = await follow(store)
    start_monitor(store)

    engine.kill()
    await follower.sees()
    await engine.start()
    await follower.sees("w")


async def test_a_dead_engines_stock_key_does_not_take_over_from_its_agent(
    etcd, store, engine, monitor, follower, background
):
    background(Registration(store, engine.worker("agent")).run())
    await follower.sees("agent")
    etcd.put("trtllm/stock", stock_record(engine.url))
    await eventually(lambda: "stock" in monitor.membership.roster.records)

    engine.kill()

    await eventually(lambda: len(story(monitor)) > 1)
    assert story(monitor) == [("agent", "joined"), ("agent", "evicted")]
    assert etcd.items("trtllm/") == {}


async def test_an_eviction_gives_way_to_owners_that_take_their_keys_out_meanwhile(
    etcd, store, engine, monitor, monkeypatch
):
    roster, grant = monitor.membership.roster, store.grant
    for n in range(20):  # Earlier incarnations, whose leases have yet to run out.
        etcd.put(f"trtllm/{n}", records.encode_worker(engine.worker(str(n))), ttl=600)
    await eventually(lambda: "19" in roster.workers)

    async def grant_late(ttl):
        etcd.delete_prefix("trtllm/")
        await eventually(lambda: len(roster.records) == 1)
        return await grant(ttl)

    monkeypatch.setattr(store, "grant", grant_late)

    assert not await Evictor(store, monitor.election, roster).evict("19", "dead")


async def test_a_new_leader_probes_without_waiting_for_a_workers_turn(
    etcd, store, engine, start_monitor
):
    etcd.put("trtllm/w", stock_record(engine.url))
    start_monitor(store, timing=Timing(interval=86_400))
    await engine.probed(1)


async def test_a_feed_is_served_to_a_proxy_that_asks_just_before_its_reader_starts(
    engine, background
):
    caches = CacheReaders(Activity(), None)
    asked = background(caches.feed(Request({"type": "http", "path_params": {"worker_id": "w"}})))
    background(caches.read(("w", engine.url)))
    assert (await asked).status_code == 200


async def test_a_crashed_stock_workers_key_is_cleared_once_another_has_its_address(
    etcd, engine, monitor
):
    etcd.put("trtllm/old", stock_record(engine.url))
    etcd.put("trtllm/new", stock_record(engine.url, "GENERATION"))
    await eventually(lambda: set(etcd.records("trtllm/")) == {"new"})


async def test_an_evicted_worker_is_not_restored_when_its_successor_answers(etcd, engine, monitor):
    engine.kill()
    for name in ("old", "new"):  # A stock worker writes its key before it listens.
        etcd.put(f"trtllm/{name}", stock_record(engine.url))
        await eventually(lambda name=name: set(etcd.records("muster/evicted/")) == {name})

    await engine.start()

    assert set(await eventually(lambda: etcd.records("trtllm/"))) == {"new"}


async def test_a_worker_that_never_recovers_is_forgotten_with_its_state(
    etcd, store, engine, monitor
):
    engine.kill()
    eviction = Eviction(
        key="trtllm/w",
        record=stock_record(engine.url).decode(),
        reason="dead",
        time=time.time() - RECOVERY_LIMIT - 1,
    )
    etcd.put("muster/evicted/w", records.encode(eviction))
    await set_agentless_state(store, "w", State.PARKED)

    await eventually(lambda: set(etcd.items()) == {"muster/leader", "muster/epoch"})


@pytest.mark.parametrize("fault", [Etcd.wipe, Etcd.delete_prefix])
async def test_after_a_wipe_stock_keys_are_written_back_but_not_one_that_its_owner_deleted(
    etcd, store, listen, monitor, follower, fault
):
    engines = {name: await listen(Engine()) for name in ("parked", "deleted", "dead")}
    for name, engine in engines.items():
        etcd.put(f"trtllm/{name}", stock_record(engine.url))
    await set_agentless_state(store, "parked", State.PARKED)
    etcd.delete("trtllm/deleted")
    engines["dead"].kill()
    await eventually(lambda: "dead" in monitor.membership.roster.evictions)
    await follower.sees("parked")
    await eventually(lambda: etcd.items("muster/names/"))  # The monitor writes it in its own time.
    before, departures = etcd.items(), list(follower.departures)

    await asyncio.to_thread(fault, etcd)

    await eventually(lambda: etcd.items().keys() == before.keys())
    assert follower.departures == departures
    await engines["dead"].start()
    await follower.sees("parked", "dead")
    assert follower.workers["parked"].state is State.PARKED


async def test_several_monitors_mend_a_large_wipe_together(etcd, store, start_monitor):
    unusable = {f"trtllm/{n}": Put(stock_record("http://a", "MM_ENCODER")) for n in range(100)}
    await store.commit(unusable)
    copies = [start_monitor(store).membership.roster.store_copy for _ in range(3)]
    await eventually(lambda: all("muster/epoch" in store_copy.entries for store_copy in copies))

    etcd.delete_prefix()

    await eventually(lambda: etcd.items("trtllm/").keys() == unusable.keys())


async def test_a_key_that_was_deleted_while_the_monitor_was_cut_off_stays_deleted(
    etcd, link, client, engine, start_monitor
):
    etcd.put("trtllm/w", stock_record(engine.url))
    monitor = start_monitor(client(link.url))
    await eventually(lambda: "muster/epoch" in monitor.membership.roster.store_copy.entries)

    link.kill()
    etcd.delete("trtllm/w")
    await link.start()

    await eventually(lambda: "trtllm/w" in monitor.membership.roster.suspects)
    await engine.probed(10)
    assert etcd.get("trtllm/w") is None


async def test_busy_is_not_dead(store, engine, monitor, follower, background):
    feed = Feed(lambda: LoadReport(0))
    app = Starlette(routes=[Route(LOAD_FEED_PATH, lambda _: feed.response())])
    sock = serving.bind("127.0.0.1", 0)
    url = serving.http_url(*sock.getsockname())
    background(serving.serve(app, sock, secret=None))
    background(announce(store, Replica(id="p", url=url, admin_url=url)))
    await store.commit({"trtllm/w": Put(stock_record(engine.url))})
    await eventually(lambda: feed.has_readers and engine.probes)

    async def relay_tokens():
        for progress in range(10_000):
            feed.publish(LoadReport(0, {"w": WorkerLoad(requests=1, progress=progress)}))
            await asyncio.sleep(0.02)

    relaying = background(relay_tokens())
    engine.reply = None
    await engine.probed(5)
    assert follower.departures == []

    relaying.cancel()
    await follower.sees()


async def test_when_most_workers_fall_silent_the_monitor_doubts_itself(
    etcd, listen, monitor, follower
):
    engines = {name: await listen(Engine()) for name in "abc"}
    for name, engine in engines.items():
        etcd.put(f"trtllm/{name}", stock_record(engine.url))
    await engines["c"].probed(1)

    for engine in engines.values():
        engine.reply = None
    await engines["a"].probed(5)
    assert follower.departures == []

    engines["a"].reply = engines["b"].reply = Engine.WELL
    await follower.sees("a", "b")


async def test_one_of_several_leads_and_hands_over_when_it_stops(etcd, store, start_monitor):
    monitors = [start_monitor(store, lease_ttl=600) for _ in range(3)]

    def leaders():
        return [monitor for monitor in monitors if monitor.election.leading]

    for _ in range(3):
        (leader,) = await eventually(leaders)
        leader.task.cancel()
        await asyncio.wait([leader.task])
    assert etcd.get("muster/leader") is None


async def test_a_leader_that_is_cut_off_steps_down_and_can_write_nothing_afterwards(
    etcd, store, link, client, start_monitor
):
    first = start_monitor(client(link.url), lease_ttl=1)
    await eventually(lambda: first.election.leading)
    second = start_monitor(store)

    link.up.clear()
    await eventually(lambda: second.election.leading and not first.election.leading)
    link.up.set()

    await eventually(lambda: first.membership.revision == etcd.revision())
    assert not await first.election.commit({"k": Put(b"v")}, {})
    assert await second.election.commit({"k": Put(b"v")}, {})


async def test_a_worker_without_an_agent_is_restored_with_its_cache(cluster, client, start_monitor):
    etcd, worker = cluster.etcd, cluster.add_worker("aggregated", record={"source": "static"})
    monitor = start_monitor(client(etcd.url))
    worker.post("/v1/completions", {"prompt": list(range(100)), "max_tokens": 1})

    def blocks():
        relay = monitor._caches._relays.get(worker.id)
        return relay.blocks if relay else None

    assert await eventually(blocks) == 3
    worker.inject(health=503)
    await eventually(lambda: blocks() is None)
    worker.inject()
    await eventually(lambda: blocks() is not None)
    assert blocks() == 3


async def test_a_parked_address_is_kept_while_it_has_a_drained_worker_and_then_for_a_week(
    etcd, engine, monitor
):
    worker = engine.worker("w", state=State.PARKED)
    etcd.put("trtllm/w", records.encode_worker(worker))
    ages = {engine.url: 1.1, "http://recent:1": 0.9, "http://abandoned:1": 1.1}
    for url, age in ages.items():
        mark = records.ParkingRecord(State.PARKED, time.time() - age * parking.KEPT_FOR)
        etcd.put(parking.key_for(url), records.encode(mark))

    await eventually(lambda: "abandoned:1" not in etcd.records("muster/parked/"))

    await eventually(
        lambda: etcd.records("muster/parked/")[worker.address]["time"] > time.time() - 60
    )
    assert "recent:1" in etcd.records("muster/parked/")
