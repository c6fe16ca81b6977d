"""A store that is full, or that will not let us write."""

import asyncio
import json

import pytest

from controlplane.net import serving
from controlplane.registry.registration import Registration, set_agentless_state
from controlplane.registry.view import Departure
from controlplane.store import (
    BuiltinSettings,
    Put,
    StoreDenied,
    StoreFull,
    connect,
    keys,
    memory,
    write_check,
)
from controlplane.store.remote import store_app
from controlplane.workers import State
from tests.controlplane.props import Engine, stock_record
from tests.harness import Cluster, Etcd, eventually, muster, wait_until
from tests.harness.etcd import SMALL_QUOTA
from tests.harness.scrapes import Scrape


@pytest.fixture
def etcd(tmp_path):
    with Etcd(tmp_path, flags=[SMALL_QUOTA, "--bcrypt-cost=4"]) as small:
        yield small


@pytest.fixture(autouse=True)
def _quick_checks(monkeypatch):
    monkeypatch.setattr(write_check, "CHECK_PERIOD", 0.05)


def failing(service) -> set[str]:
    samples = Scrape(service).samples
    return {s.labels["reason"] for s in samples if s.name.endswith("writes_failing") and s.value}


def test_a_full_etcd_is_reported_while_the_cluster_serves_on(tmp_path, etcd, spawn):
    def run(*arguments):
        process = spawn(muster(*arguments, "--etcd", etcd.url))
        return process.wait(), process.log

    with Cluster(tmp_path, etcd=etcd) as cluster:
        with_agent = cluster.add_worker("aggregated", agent=True)
        without = cluster.add_worker("aggregated")
        monitor, _ = cluster.add_monitor(), cluster.add_proxy()
        wait_until(lambda: monitor.get("/health").json()["leading"])
        members = etcd.items("trtllm/") | etcd.items("muster/")

        etcd.fill()

        status, text = run("status")
        assert status == 0
        assert "Writes fail because the store is full" in text and "space exceeded" in text
        for worker in (with_agent, without):
            status, text = run("drain", worker.id)
            assert (status, "database space exceeded" in text) == (1, True)
        latecomer = cluster.add_proxy()
        assert latecomer.complete().is_success
        for service in (with_agent.agent, latecomer.admin, monitor):
            wait_until(lambda service=service: failing(service) == {"full"})
        assert "space exceeded" in monitor.get("/dashboard/state").json()["overview"]["write_error"]
        assert monitor.get("/health").json()["leading"]
        assert etcd.items("trtllm/") | etcd.items("muster/") == members

        etcd.make_room()

        wait_until(lambda: len(etcd.items("muster/proxies/")) == 2)
        wait_until(lambda: json.loads(etcd.get(with_agent.key))["state"] == "parked")
        assert json.loads(run("status", "--json")[1])["write_error"] is None


@pytest.mark.parametrize("leads", [True, False], ids=["the leader", "a monitor that cannot lead"])
async def test_a_dead_worker_is_dropped_from_a_full_etcd_and_restored_after_it(
    etcd, store, listen, follow, start_monitor, background, leads
):
    leased, stock, follower = await listen(Engine()), await listen(Engine()), await follow(store)
    background(Registration(store, leased.worker("leased")).run())
    etcd.put("trtllm/stock", record := stock_record(stock.url))
    await set_agentless_state(store, "stock", State.PARKED)
    await follower.sees("leased", "stock")
    if not leads:
        await asyncio.to_thread(etcd.fill)
    monitor = start_monitor(store)
    await stock.probed(1)
    await asyncio.to_thread(etcd.fill)

    leased.kill()
    stock.kill()
    await follower.sees()
    assert monitor.election.leading == leads

    await stock.start()
    await asyncio.to_thread(etcd.make_room)
    await eventually(lambda: etcd.get("trtllm/stock") == record and "stock" in follower.workers)
    assert follower.workers["stock"].state is State.PARKED
    await eventually(lambda: monitor.election.leading and not monitor.membership.store_error)


async def test_an_agent_withdraws_its_dead_engine_from_a_full_etcd(
    etcd, store, engine, follow, background
):
    follower, registration = await follow(store), Registration(store, engine.worker("w"), ttl=600)
    background(registration.run())
    await follower.sees("w")
    await asyncio.to_thread(etcd.fill)

    engine.kill()
    await registration.withdraw("it crashed")

    await eventually(lambda: follower.departures == [("w", Departure.VANISHED)])


async def test_a_worker_that_cannot_register_again_is_kept_past_its_grace(
    etcd, store, engine, follow
):
    etcd.put("trtllm/w", stock_record(engine.url), ttl=60)
    follower = await follow(store, grace=0.1, writes_under=[keys.REPLICAS])
    await asyncio.to_thread(etcd.fill)
    await eventually(lambda: "space exceeded" in (follower.membership.store_error or ""))
    etcd.revoke_leases()

    await engine.probed(3)

    assert set(follower.workers) == {"w"}


async def test_a_check_changes_nothing_and_finds_a_login_that_may_only_read(etcd, client, spawn):
    etcd.allow("muster", "barley", "READWRITE")
    etcd.enable_auth("sesame")
    store, revision = client(etcd.url, user="muster", password="barley"), etcd.revision()
    await store.check_writes(keys.WRITTEN)
    assert etcd.revision() == revision

    etcd.allow("muster", "barley", "READ")

    with pytest.raises(StoreDenied, match="permission denied"):
        await store.check_writes(keys.WRITTEN)
    login = ("--etcd-user", "muster", "--etcd-password", "barley")
    status = spawn(muster("status", "--etcd", etcd.url, *login))
    await asyncio.to_thread(status.wait)
    assert "Writes fail for this login" in status.log and "permission denied" in status.log


@pytest.mark.parametrize(("limit", "value"), [("MAX_BYTES", 3000), ("MAX_LEASES", 1)])
async def test_a_check_finds_the_built_in_store_full(stack, background, monkeypatch, limit, value):
    monkeypatch.setattr(memory, limit, value)
    local, sock = await stack.enter_async_context(memory.MemoryStore()), serving.bind("::1", 0)
    background(serving.serve(store_app(local), sock, secret=None))
    url = serving.http_url("::1", sock.getsockname()[1])
    remote = await stack.enter_async_context(connect(BuiltinSettings(url)))
    await remote.commit({"k": Put(bytes(2000), lease := await remote.grant(60))})

    for store in (local, remote):
        with pytest.raises(StoreFull, match="the store is full"):
            await store.check_writes(keys.WRITTEN)

    await remote.revoke(lease)
    await remote.check_writes(keys.WRITTEN)
