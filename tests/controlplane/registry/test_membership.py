"""Members and followers on a real etcd, while etcd fails in every way that it can."""

import asyncio
import gc
import random

import pytest

from controlplane.registry.registration import (
    Registration,
    announce,
    set_agentless_state,
)
from controlplane.registry.roster import read_roster
from controlplane.registry.view import Departure
from controlplane.store import Put, StoreError
from controlplane.workers import Replica, State
from tests.controlplane.props import Engine, cluster_record, stock_record
from tests.harness import Etcd, eventually


@pytest.fixture
async def follower(store, follow):
    return await follow(store)


@pytest.fixture
async def registration(store, engine, follower, background):
    registration = Registration(store, engine.worker("w"))
    registration.task = background(registration.run())
    await follower.sees("w")
    return registration


async def test_a_worker_drains_and_leaves(etcd, registration, follower):
    revision = await registration.set_state(State.DRAINING)
    await eventually(lambda: follower.membership.revision >= revision)
    assert follower.workers["w"].state is State.DRAINING

    await registration.deregister()

    await eventually(lambda: follower.departures == [("w", Departure.LEFT)])
    assert await registration.set_state(State.SERVING) == 0
    assert etcd.items("trtllm/") == {}


async def test_a_worker_withdraws_and_returns(store, registration, follower, background):
    registration.task.cancel()
    await registration.withdraw("its engine crashed")
    await eventually(lambda: follower.departures == [("w", Departure.EVICTED)])
    assert (await read_roster(store)).evictions["w"].reason == "its engine crashed"

    background(registration.run())
    await follower.sees("w")


@pytest.mark.parametrize("fault", [Etcd.wipe, Etcd.revoke_leases, Etcd.delete_prefix])
async def test_members_register_again_as_they_were_and_no_follower_notices(
    etcd, store, engine, registration, follower, background, fault
):
    background(announce(store, Replica(id="p", url=engine.url, admin_url=engine.url)))
    await registration.set_state(State.PARKED)
    await eventually(lambda: follower.replicas)
    before = etcd.items()

    await asyncio.to_thread(fault, etcd)

    await eventually(lambda: etcd.items() == before)
    await eventually(lambda: follower.membership.revision == etcd.revision())
    assert (follower.departures, follower.replicas) == ([], {"p"})
    assert not follower.membership.roster.suspects


async def test_a_vanished_worker_is_kept_while_it_answers(etcd, engine, registration, follower):
    registration.task.cancel()
    etcd.revoke_leases()
    await engine.probed(2)
    assert follower.departures == []

    engine.kill()
    await eventually(lambda: follower.departures == [("w", Departure.VANISHED)])


async def test_a_vanished_worker_is_not_kept_for_ever(etcd, store, engine, follow):
    etcd.put("trtllm/w", stock_record(engine.url), ttl=60)
    follower = await follow(store, grace=0.1)
    etcd.revoke_leases()
    await eventually(lambda: follower.departures == [("w", Departure.VANISHED)])


async def test_grace_does_not_run_out_while_no_one_can_register(etcd, store, engine, follow):
    etcd.put("trtllm/w", stock_record(engine.url), ttl=60)
    follower = await follow(store, grace=1)
    etcd.revoke_leases()
    await eventually(lambda: follower.membership.roster.suspects)
    etcd.stop()

    await engine.probed(5)

    assert set(follower.workers) == {"w"}


async def test_a_proxy_that_stops_is_dropped_although_it_still_answers(
    store, engine, follower, background
):
    task = background(announce(store, Replica(id="p", url=engine.url, admin_url=engine.url)))
    await eventually(lambda: follower.replicas == {"p"})
    task.cancel()
    await eventually(lambda: follower.replicas == set())


async def test_only_the_named_disagg_cluster_is_followed(etcd, store, follow):
    etcd.put("/trtllm-disagg//workers/unnamed", cluster_record("a", 1))
    etcd.put("/trtllm-disagg/blue/workers/blue", cluster_record("b", 1))

    assert set((await follow(store)).workers) == set()
    assert set((await follow(store, cluster_name="")).workers) == {"unnamed"}
    assert set((await follow(store, cluster_name="blue")).workers) == {"blue"}


async def test_a_stock_worker_is_drained_without_touching_its_key(etcd, store, follower):
    etcd.put("trtllm/w", record := stock_record("http://a:1"))
    for state in (State.DRAINING, State.SERVING):
        revision = await set_agentless_state(store, "w", state)
        await eventually(lambda revision=revision: follower.membership.revision >= revision)
        assert follower.workers["w"].state is state
    assert etcd.get("trtllm/w") == record


async def test_followers_that_start_amid_churn_all_end_up_matching_etcd(
    etcd, store, client, follow, background
):
    async def churn(chance):
        while not done.is_set():
            number = chance.randrange(1, 20)
            put = Put(stock_record(f"http://worker:{number}"))
            await store.commit({f"trtllm/{number}": chance.choice([put, None])})

    done = asyncio.Event()
    churning = [background(churn(random.Random(seed))) for seed in range(3)]
    followers = [await follow(client(etcd.url)) for _ in range(10)]
    done.set()
    await asyncio.gather(*churning)

    for follower in followers:
        await follower.sees(*etcd.records("trtllm/"))


async def test_a_silent_link_shows_as_a_stale_view_which_then_catches_up_past_a_compaction(
    etcd, link, client, follow, listen
):
    old, new = await listen(Engine()), await listen(Engine())
    etcd.put("trtllm/old", stock_record(old.url))
    follower = await follow(client(link.url))
    assert follower.membership.stale_seconds == 0

    link.up.clear()
    old.kill()
    etcd.delete("trtllm/old")
    etcd.put("trtllm/new", stock_record(new.url))
    etcd.compact()
    await eventually(lambda: follower.membership.stale_seconds > 0)
    assert set(follower.workers) == {"old"}

    link.up.set()
    await follower.sees("new")
    assert follower.membership.stale_seconds == 0


async def test_a_worker_registers_once_etcd_is_up(etcd, store, engine, background, caplog):
    etcd.stop()
    background(Registration(store, engine.worker("w")).run())
    await eventually(lambda: "Still trying to write trtllm/w" in caplog.text)

    await asyncio.to_thread(etcd.start)

    await eventually(lambda: etcd.get("trtllm/w"))


async def test_three_members_serve_through_a_frozen_one_and_recover_from_a_lost_quorum(
    tmp_path, stack, client, engine, follow, background
):
    etcd = stack.enter_context(Etcd(tmp_path, members=3))
    store = client(etcd.url)
    follower = await follow(store)
    registration = Registration(store, engine.worker("w"))
    background(registration.run())
    await follower.sees("w")

    def in_use():
        return etcd.urls.index(f"http://{store._members.current.address}")

    etcd.freeze(frozen := in_use())
    await registration.set_state(State.DRAINING)
    await eventually(lambda: follower.workers["w"].state is State.DRAINING)

    etcd.stop(*({0, 1, 2} - {in_use()} | {frozen}))
    await eventually(lambda: follower.membership.stale_seconds > 0)

    await asyncio.to_thread(etcd.start)
    await registration.set_state(State.SERVING)
    await eventually(lambda: follower.workers["w"].state is State.SERVING)
    assert follower.departures == []


async def test_watches_that_a_member_without_a_leader_refuses_log_no_traceback(
    tmp_path, stack, client, caplog
):
    etcd = stack.enter_context(Etcd(tmp_path, members=3))
    store = client(etcd.urls[0])
    etcd.stop(1, 2)

    async def is_refused():
        try:
            await anext(store.watch(["trtllm/", "muster/"]))
        except StoreError as error:
            return "no leader" in str(error)

    await eventually(is_refused)
    for _ in range(20):
        await asyncio.gather(*(is_refused() for _ in range(10)))
    gc.collect()  # That is when asyncio reports a task whose exception was overlooked.
    assert [record.message for record in caplog.records if record.name == "asyncio"] == []
