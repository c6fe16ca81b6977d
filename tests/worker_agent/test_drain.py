"""Draining against a replica whose reports the test dictates."""

import asyncio
import json
import re
import signal

import pytest
from click.testing import CliRunner
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from controlplane.feeds import Feed
from controlplane.feeds.load import LOAD_FEED_PATH, LoadReport, WorkerLoad
from controlplane.net.serving import bind, http_url, serve
from controlplane.registry.drain import DrainClient, DrainError, find_worker, last_of_their_role
from controlplane.store.memory import MemoryStore
from controlplane.tasks import alongside
from controlplane.workers import Role, State, Worker
from muster.cli import main
from tests.harness import Cluster, eventually, muster
from tests.worker_agent.observing import eviction_reason, records_at, registered, waiting_for

SECRET = "open sesame"


class Replica:
    def __init__(self, etcd):
        self._etcd = etcd
        self._report = LoadReport(revision=0)
        self.feed = Feed(lambda: self._report)

    def report(self, worker, requests, progress=0):
        """Catch up with etcd, and report this load."""
        self._report.revision = self._etcd.revision()
        self.report_without_etcd(worker, requests, progress)

    def report_without_etcd(self, worker, requests, progress=0):
        self._report.workers = {worker.id: WorkerLoad(requests, progress)}
        self.feed.publish(self._report)


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path, secret=SECRET) as guarded:
        yield guarded


@pytest.fixture
async def replica(cluster):
    replica, sock = Replica(cluster.etcd), bind("127.0.0.1", 0)
    url = http_url(*sock.getsockname())
    cluster.etcd.put("muster/proxies/p1", {"id": "p1", "url": url, "admin_url": url})

    async def feed(_):
        return replica.feed.response()

    app = Starlette(routes=[Route(LOAD_FEED_PATH, feed), Route("/health", Response())])
    listener = asyncio.create_task(serve(app, sock, secret=SECRET))
    yield replica
    listener.cancel()
    await asyncio.wait([listener])


@pytest.fixture
def operate(cluster, spawn):
    def run(*arguments, secret=SECRET):
        return spawn(muster(*arguments, "--etcd", cluster.etcd.url, "--cluster-secret", secret))

    return run


async def exit_status(process):
    return await asyncio.to_thread(process.wait)


def state_of(etcd, worker):
    marking = etcd.get(f"muster/states/{worker.id}") or etcd.get(worker.key)
    return json.loads(marking).get("state")


@pytest.mark.parametrize("agent", [True, False])
async def test_a_drain_waits_for_each_replica_and_says_so(cluster, replica, operate, agent):
    stock = {"source": "stock"}
    worker = cluster.add_worker("context", agent=agent, record=stock)
    drain = operate("drain", worker.url)
    await eventually(lambda: "Waiting for proxy p1 to learn of the drain" in drain.log)
    replica.report(worker, requests=2)
    await eventually(lambda: "Waiting for 2 requests on proxy p1" in drain.log)
    assert state_of(cluster.etcd, worker) == "draining"
    assert f"Warning: {worker.id} is the last serving context worker of model" in drain.log
    replica.report(worker, requests=0)
    assert await exit_status(drain) == 0
    assert state_of(cluster.etcd, worker) == "parked"

    assert await exit_status(operate("undrain", worker.id[:-2])) == 0
    assert state_of(cluster.etcd, worker) == "serving"


async def test_an_undrain_ends_the_drain_of_a_worker_without_an_agent(cluster, replica, operate):
    worker = cluster.add_worker("context")
    drain = operate("drain", worker.id)
    await eventually(lambda: "Waiting for proxy p1" in drain.log)

    assert await exit_status(operate("undrain", worker.id)) == 0

    assert await exit_status(drain) == 1
    assert "undrained meanwhile" in drain.log


async def test_a_drain_that_runs_out_of_time_goes_on_and_survives_a_restart(
    cluster, replica, operate
):
    worker = cluster.add_worker("generation", agent=True)
    refused = operate("drain", worker.id, secret="wrong")
    assert (await exit_status(refused), "secret" in refused.log) == (1, True)
    assert worker.agent.post("/drain?wait=soon").status_code == 400
    assert state_of(cluster.etcd, worker) == "serving"

    drain = operate("drain", worker.id, "--timeout", 1)
    assert await exit_status(drain) == 1
    assert "still draining after 1 s" in drain.log
    await eventually(lambda: state_of(cluster.etcd, worker) == "draining")
    replica.report(worker, requests=0)
    await eventually(lambda: state_of(cluster.etcd, worker) == "parked")

    worker.process.kill()
    eviction_reason(cluster.etcd, worker.id)
    worker.process.start()
    assert registered(cluster.etcd, worker.url, other_than=worker.id)["state"] == "parked"
    assert worker.agent.post("/undrain?wait=30").json() == {"state": "serving", "waiting_for": []}


def seconds_left(etcd, worker):
    marking = etcd.get(f"muster/states/{worker.id}") or etcd.get(worker.key)
    return json.loads(marking).get("drain_within")


@pytest.mark.parametrize("agent", [True, False])
async def test_a_missed_deadline_and_a_proxy_that_ignores_it_are_reported(
    cluster, replica, operate, agent
):
    worker = cluster.add_worker("generation", agent=agent)
    drain = operate("drain", worker.id, "--within", 0.2, "--timeout", 0.3)
    assert await exit_status(drain) == 1
    assert "too old to honour a deadline, and will move no request: p1." in drain.log
    assert "It has missed its deadline of 0.2 s" in drain.log
    assert state_of(cluster.etcd, worker) == "draining"
    assert 0 <= seconds_left(cluster.etcd, worker) <= 0.2


async def test_a_later_order_can_only_bring_the_deadline_forward(cluster, replica):
    worker = cluster.add_worker("generation", agent=True)

    def order(query):
        return worker.agent.post(f"/drain?{query}").json().get("within")

    for bad in ("-1", "nan", "inf", "soon", ""):
        assert worker.agent.post(f"/drain?within={bad}").status_code == 400
    assert order("") is None
    assert 400 < order("within=500") <= 500
    await eventually(lambda: 400 < (seconds_left(cluster.etcd, worker) or 0) <= 500)
    assert max(order("within=100"), order("within=900"), order("")) <= 100
    await eventually(lambda: seconds_left(cluster.etcd, worker) <= 100)
    worker.agent.post("/undrain?wait=30")
    assert seconds_left(cluster.etcd, worker) is order("") is None


async def test_an_agent_that_knows_no_deadlines_is_reported():
    states, warnings, sock = ["draining", "parked"], [], bind("127.0.0.1", 0)
    url = http_url(*sock.getsockname())

    async def drain(_):
        return JSONResponse({"state": states.pop(0), "waiting_for": []})

    app = Starlette(routes=[Route("/drain", drain, methods=["GET", "POST"])])
    async with alongside(serve(app, sock, secret=None)), MemoryStore() as store:
        worker = Worker(id="w", url=url, role=Role.DECODE, agent_url=url)
        await DrainClient(store, None).drain(worker, within=5, warn=warnings.append)
    assert warnings == [
        "The agent of w is too old to pass a deadline on, so no request will be moved."
    ]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("drain w --within nan", "must be a number of seconds"),
        ("drain w --within -1", "not in the range"),
        ("agent --url http://127.0.0.1:1 --drain-within 301", "beyond --drain-timeout"),
    ],
)
def test_a_deadline_that_makes_no_sense_is_refused(arguments, complaint):
    result = CliRunner().invoke(main, arguments.split())
    assert (result.exit_code, complaint in result.output) == (2, True)


@pytest.mark.parametrize("ending", ["idle", "second signal"])
async def test_sigterm_deregisters_only_after_the_drain(cluster, replica, ending):
    worker = cluster.add_worker("generation", agent=True)
    agent = worker.agent
    agent.process.signal(signal.SIGTERM)
    await eventually(lambda: state_of(cluster.etcd, worker) == "draining")
    replica.report(worker, requests=1)
    await eventually(lambda: waiting_for(worker) == ["1 request on proxy p1"])
    assert agent.post("/undrain").status_code == 409
    await eventually(lambda: "is the last serving generation worker" in agent.process.log)
    assert records_at(cluster.etcd, worker.url)
    if ending == "idle":
        replica.report(worker, requests=0)
    else:
        await eventually(
            lambda: "again" in agent.process.log or agent.process.signal(signal.SIGTERM)
        )
    await eventually(lambda: cluster.etcd.get(f"muster/left/{worker.key}"))
    assert not records_at(cluster.etcd, worker.url)
    assert await exit_status(agent.process) == 0


async def test_sigterm_waits_for_open_requests_even_without_etcd(cluster, replica):
    worker = cluster.add_worker("generation", agent=True)
    agent = worker.agent.process
    replica.report(worker, requests=1)
    cluster.etcd.stop()

    agent.signal(signal.SIGTERM)

    await eventually(lambda: replica.feed.has_readers)
    assert "Deregistering" not in agent.log
    replica.report_without_etcd(worker, requests=0)
    assert await exit_status(agent) == 0


async def test_a_drain_waits_for_a_replica_whose_key_has_vanished(cluster, replica):
    worker = cluster.add_worker("generation", agent=True)
    record = cluster.etcd.get("muster/proxies/p1")
    cluster.etcd.put("muster/proxies/p1", record, ttl=600)
    cluster.etcd.revoke_leases()

    worker.agent.post("/drain")

    await eventually(lambda: waiting_for(worker) == ["proxy p1 to learn of the drain"])
    replica.report(worker, requests=1)
    await eventually(lambda: waiting_for(worker) == ["1 request on proxy p1"])


async def test_an_engine_whose_health_check_fails_stays_while_its_requests_move(cluster, replica):
    busy, stuck = cluster.add_workers("generation", 2, agent=True)

    async def make_progress():
        for progress in range(10_000):
            replica.report(busy, requests=1, progress=progress)
            await asyncio.sleep(0.2)

    async with alongside(make_progress()):
        busy.inject(health=503)
        await eventually(lambda: replica.feed.readers == 1)
        await asyncio.to_thread(stuck.inject, health=503)
        await eventually(lambda: not records_at(cluster.etcd, stuck.url))
        assert busy.id in records_at(cluster.etcd, busy.url)
    busy.inject()
    await eventually(lambda: not replica.feed.has_readers)


def test_a_worker_is_named_by_id_address_or_unique_prefix():
    workers = [
        Worker(id="a1", url="http://127.0.0.1:8001", role=Role.PREFILL),
        Worker(id="a12", url="http://[::1]:8001", role=Role.PREFILL),
        Worker(id="b1", url="http://gpu-7:8001", role=Role.PREFILL),
    ]
    names = "a1", "localhost:8001", "[::1]:8001", "b", "http://GPU-7:8001/"
    assert [find_worker(workers, name).id for name in names] == ["a1", "a1", "a12", "b1", "b1"]
    with pytest.raises(DrainError, match="fits 2 workers, such as a1, a12"):
        find_worker(workers, "a")
    for unknown in ("", "c", "gpu-7:8002"):
        with pytest.raises(DrainError, match="no worker"):
            find_worker(workers, unknown)


def test_an_instances_name_is_not_taken_for_the_start_of_another_workers_id():
    workers = [
        Worker(id=id_, url=f"http://{id_}", role=Role.DECODE, labels={"instance": instance})
        for id_, instance in (("generation-1f", "generation-2"), ("generation-9c", "generation-1"))
    ]
    assert find_worker(workers, "generation-1").id == "generation-9c"


@pytest.mark.parametrize(
    ("others", "warning"),
    [
        ([], "worker of model m. New requests will get 503"),
        ([("m", Role.DECODE, State.PARKED), ("n", Role.DECODE, State.SERVING)], "503"),
        ([("m", Role.AGGREGATED, State.SERVING)], r"worker of model m\.$"),
        ([("m", Role.DECODE, State.SERVING)], "^$"),
        ([("", Role.DECODE, State.SERVING)], "^$"),
    ],
)
def test_only_the_last_serving_worker_of_a_role_and_model_is_warned_of(others, warning):
    kinds = [("m", Role.DECODE, State.SERVING), ("m", Role.PREFILL, State.SERVING), *others]
    workers = [
        Worker(id=str(number), url="http://a:1", model=model, role=role, state=state)
        for number, (model, role, state) in enumerate(kinds)
    ]
    assert re.search(warning, last_of_their_role(workers).get("0", ""))


def test_a_worker_of_any_role_counts_for_every_role():
    prefill = Worker(id="p", url="http://a:1", role=Role.PREFILL)
    one, other = (Worker(id=n, url="http://a:1", role=Role.AGGREGATED, any_role=True) for n in "ab")
    assert last_of_their_role([prefill, one, other]) == {}
    assert last_of_their_role([prefill, one]) == {
        "a": "a is the last serving any-role worker. New requests will get 503 until another one "
        "serves."
    }
