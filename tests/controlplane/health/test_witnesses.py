"""What a monitor makes of proxies' second opinions, and of proxies that have none to give."""

import asyncio
import json

import pytest
from starlette.applications import Starlette
from starlette.routing import Route

from controlplane.feeds import Feed
from controlplane.feeds.load import LOAD_FEED_PATH, LoadReport, WorkerLoad
from controlplane.health import witness as witness_module
from controlplane.health.probes import Prober
from controlplane.health.rules import ProbeResult, Timing
from controlplane.health.witness import Witness, Witnesses
from controlplane.monitor import Monitor, MonitorSettings
from controlplane.net import serving
from controlplane.registry.registration import announce
from controlplane.store import Put
from controlplane.workers import Replica
from tests.controlplane.props import Engine, stock_record
from tests.harness import eventually, free_port


class AdminPort:
    """A proxy's load feed and, unless it is `old`, its second opinions."""

    def __init__(self, roster, old):
        self.load = LoadReport(0)
        self.feed = Feed(lambda: self.load)
        self.sock = serving.bind("127.0.0.1", 0)
        url = serving.http_url(*self.sock.getsockname())
        self.replica = Replica(id=url, url=url, admin_url=url, probes=not old)
        routes = [Route(LOAD_FEED_PATH, lambda _: self.feed.response())]
        self.app = Starlette(routes=routes + [Witness(roster, None).route] * (not old))

    def hold(self, **requests):
        self.load.workers = {worker: WorkerLoad(count) for worker, count in requests.items()}
        self.feed.publish(self.load)


@pytest.fixture
async def follower(store, follow):
    return await follow(store)


@pytest.fixture
def add_proxy(store, follower, background):
    async def add(*, old=False):
        port = AdminPort(follower.membership.roster, old)
        background(serving.serve(port.app, port.sock, secret=None))
        background(announce(store, port.replica))
        await eventually(lambda: port.replica.id in follower.replicas)
        return port

    return add


@pytest.fixture
def add_engines(store, listen, follower):
    async def add(names):
        engines = {name: await listen(Engine()) for name in names}
        await store.commit({f"trtllm/{n}": Put(stock_record(e.url)) for n, e in engines.items()})
        await follower.sees(*names)
        return engines

    return add


async def test_workers_that_freeze_together_go_on_a_proxys_word_unless_they_may_be_busy(
    store, add_proxy, add_engines, follower, start_monitor
):
    proxy, engines = await add_proxy(), await add_engines("abcd")
    proxy.hold(b=1)
    monitor = start_monitor(store)
    await eventually(lambda: proxy.feed.has_readers and all(e.probes for e in engines.values()))

    for engine in engines.values():
        engine.reply = None

    await engines["a"].probed(7)
    assert (follower.departures, monitor.election.leading) == ([], True)

    proxy.hold(b=0)
    await follower.sees()


async def test_a_refusal_counts_only_once_an_old_proxy_has_lost_its_requests_there(
    store, add_proxy, add_engines, follower, start_monitor
):
    proxy, engines = await add_proxy(old=True), await add_engines("w")
    proxy.hold(w=1)
    monitor = start_monitor(store)
    await eventually(lambda: monitor.load.reports and engines["w"].probes)

    engines["w"].kill()
    await eventually(lambda: monitor.reachability.isolated)
    assert follower.departures == []

    proxy.hold(w=0)
    await follower.sees()


async def test_a_dead_worker_waits_only_until_a_dead_proxy_is_known_to_be_gone(
    etcd, store, add_engines, follower, start_monitor
):
    engines, url = await add_engines("w"), f"http://127.0.0.1:{free_port()}"
    etcd.put("muster/proxies/p", {"url": url, "admin_url": url, "probes": True})
    monitor = start_monitor(store)
    engines["w"].kill()
    await eventually(lambda: monitor.reachability.isolated)
    assert follower.departures == []

    etcd.delete("muster/proxies/p")
    await follower.sees()


async def test_the_one_proxy_that_can_probe_is_found_among_old_ones(
    add_proxy, add_engines, background
):
    proxies = [await add_proxy(old=bool(number)) for number in range(8)]
    await add_engines("w")
    witnesses = Witnesses(None, lambda: [proxy.replica for proxy in proxies])
    background(witnesses.run())

    with Prober(f"http://127.0.0.1:{free_port()}") as cut_off:
        for _ in range(5):
            seen = await witnesses.cross_check(cut_off, "w", 10, suspect=True)
            assert (seen.own.result, seen.finding.result) == (ProbeResult.REFUSED, ProbeResult.WELL)


async def test_a_proxy_probes_registered_workers_only_and_answers_each_when_it_can(
    add_proxy, add_engines, listen
):
    proxy, engines = await add_proxy(), await add_engines(["frozen", "killed"])
    stranger, url = await listen(Engine()), proxy.replica.admin_url + "/probes"
    engines["frozen"].reply = None
    engines["killed"].kill()
    questions = [{"worker": name, "timeout": 60} for name in (*engines, stranger.url)]

    async with serving.control_client(None) as client:
        async with client.stream("POST", url, json=questions) as response:
            lines = response.aiter_lines()
            replies = [json.loads(await anext(lines)) for _ in range(2)]
        assert (await client.post(url, json=[{"worker": "killed"}])).status_code == 400

    assert {reply["worker"]: reply["finding"] for reply in replies} == {
        "killed": {"answer": ProbeResult.REFUSED, "cause": ""},
        stranger.url: None,
    }
    assert stranger.connections == 0


async def test_a_proxy_with_no_room_for_a_probe_says_so(
    add_proxy, add_engines, background, monkeypatch
):
    monkeypatch.setattr(witness_module, "MAX_PROBES", 1)
    proxy, engines = await add_proxy(), await add_engines(["frozen", "well"])
    engines["frozen"].reply = None
    witnesses = Witnesses(None, lambda: [proxy.replica])
    background(witnesses.run())

    with Prober(engines["frozen"].url) as slow, Prober(f"http://127.0.0.1:{free_port()}") as other:
        background(witnesses.cross_check(slow, "frozen", 60, suspect=True))
        await eventually(lambda: engines["frozen"].probes == 2)
        seen = await witnesses.cross_check(other, "well", 0.1, suspect=True)

    assert seen.theirs.result is ProbeResult.UNASKED
    assert engines["well"].connections == 0


async def test_what_the_kernel_or_tls_said_is_in_an_evictions_reason(
    etcd, store, engine, start_monitor
):
    engine.converse = lambda _reader, _writer: asyncio.sleep(0)
    etcd.put("trtllm/w", stock_record(engine.url.replace("http:", "https:")))
    start_monitor(store)

    eviction = (await eventually(lambda: etcd.records("muster/evicted/")))["w"]

    assert eviction["reason"].startswith("it cannot be reached: ")
    assert "reset" in eviction["reason"].lower()


async def test_a_proxy_that_is_slow_to_connect_does_not_confirm_a_refusal(
    add_proxy, add_engines, background, monkeypatch
):
    proxy, engines = await add_proxy(), await add_engines("w")
    witnesses = Witnesses(None, lambda: [proxy.replica])
    background(witnesses.run())
    # As if its first packet were lost.
    monkeypatch.setattr(witness_module, "_REFUSAL_TIMEOUT", 1e-9)

    with Prober(f"http://127.0.0.1:{free_port()}") as cut_off:
        seen = await witnesses.cross_check(cut_off, "w", 10, suspect=False)

    assert (seen.finding.result, engines["w"].probes) == (ProbeResult.WELL, 1)


async def test_a_monitor_inside_the_only_proxy_takes_its_own_word_for_a_refusal(
    store, add_proxy, add_engines, follower, background
):
    proxy, engines = await add_proxy(), await add_engines("w")
    proxy.hold(w=1)
    settings = MonitorSettings(timing=Timing(interval=0.05))
    monitor = Monitor(store, proxy.replica.admin_url, settings)
    background(monitor.run())
    await eventually(lambda: monitor.load.reports and engines["w"].probes)

    engines["w"].kill()

    await follower.sees()


async def test_a_connection_that_ends_without_a_reply_is_not_the_workers_own_word(
    etcd, store, add_engines, follower, start_monitor
):
    engines, url = await add_engines("w"), f"http://127.0.0.1:{free_port()}"
    engines["w"].converse = lambda reader, _writer: reader.read(1)  # As some firewalls do.
    etcd.put("muster/proxies/p", {"url": url, "admin_url": url, "probes": True})
    monitor = start_monitor(store)

    await eventually(lambda: monitor.reachability.isolated or follower.departures)
    assert follower.departures == []
    assert "without an HTTP reply" in monitor.reachability.trouble

    etcd.delete("muster/proxies/p")
    await follower.sees()
