import asyncio
import gc
import threading
import time
from contextlib import AsyncExitStack

import msgspec
import pytest
from starlette.applications import Starlette
from starlette.routing import Route

from controlplane.feeds.activity import WorkerActivity
from controlplane.feeds.load import LOAD_FEED_PATH, ClusterLoad
from controlplane.net import serving
from controlplane.registry.view import Departure, Update
from controlplane.tasks import alongside
from controlplane.workers import Replica
from devengine import SIMULATED_TOKENIZER
from proxy.placement import (
    NotReady,
    Placer,
    RoutingRequest,
    RoutingSettings,
    UnknownModel,
    tokenizers,
)
from proxy.placement.report_timer import MAX_PROGRESS_PERIOD, ReportTimer
from proxy.prompts import load_tokenizer
from proxy.routing.ranks import TrackedWorker
from proxy.routing.settings import PolicyName, PolicySettings
from tests.harness import eventually
from tests.proxy.routing.rig import worker

FOLDER = str(SIMULATED_TOKENIZER)


@pytest.fixture(autouse=True)
def asked_for(monkeypatch):
    """The names of the tokenizers loaded. Each is the simulated one, so nothing asks the hub."""
    names = []
    monkeypatch.setattr(
        tokenizers, "load_tokenizer", lambda name: names.append(name) or load_tokenizer(FOLDER)
    )
    return names


async def start(stack, *workers, name="one", **settings) -> tuple[Placer, Replica]:
    placer = Placer(RoutingSettings(**settings), name, None)
    sock = serving.bind("127.0.0.1", 0)
    url = serving.http_url(*sock.getsockname())

    async def feed(_):
        return placer.load_feed.response()

    app = Starlette(routes=[Route(LOAD_FEED_PATH, feed)])
    await stack.enter_async_context(alongside(placer.run(), serving.serve(app, sock, secret=None)))
    placer.apply(Update(revision=1, workers=workers))
    return placer, Replica(id=name, url=url, admin_url=url)


def place(placer, prompt="Hello"):
    request = RoutingRequest(
        {"prompt": msgspec.Raw(msgspec.json.encode(prompt)), "stream": msgspec.Raw(b"true")}
    )
    return placer.place(placer.resolve("m"), request)


def rank(placer, name):
    return placer.describe().workers[name].ranks[0]


async def test_one_model_takes_any_name_and_several_only_their_own():
    async with AsyncExitStack() as stack:
        placer, _ = await start(stack)
        with pytest.raises(NotReady):
            placer.resolve("m")
        placer.apply(Update(revision=2, workers=(worker("a0"),)))
        assert placer.resolve("gpt-4").name == placer.resolve(None).name == "m"
        placer.apply(Update(revision=3, workers=(worker("c0", model="n"),)))
        with pytest.raises(UnknownModel) as error:
            placer.resolve("gpt-4")
        assert (error.value.served, placer.unready_reason()) == (["m", "n"], None)


async def test_a_model_whose_workers_are_away_is_not_answered_by_another():
    async with AsyncExitStack() as stack:
        placer, _ = await start(stack, worker("a0"), worker("a1", model="n"))
        model = placer.resolve("m")
        placer.apply(Update(revision=2, departures={"a0": Departure.EVICTED}))
        with pytest.raises(NotReady):
            await place(placer)
        placer.apply(Update(revision=3, workers=(worker("a2"),)))
        assert (await placer.place(model, RoutingRequest({}))).decode.worker.id == "a2"


@pytest.mark.parametrize(
    ("flag", "record", "expected"), [("f", "r", "f"), (None, "r", "r"), (None, None, "m")]
)
async def test_the_tokenizer_is_the_flags_the_records_or_the_models(
    asked_for, flag, record, expected
):
    async with AsyncExitStack() as stack:
        placer, _ = await start(stack, worker("a0", tokenizer=record), tokenizer=flag)
        await eventually(lambda: placer.resolve("a/clients-name").tokenizer)
        placer.apply(Update(revision=2, workers=(worker("a1", tokenizer=record),)))
        await asyncio.sleep(0)
    assert asked_for == [expected]


async def test_requests_are_routed_by_text_while_a_tokenizer_loads(monkeypatch):
    downloaded = threading.Event()
    monkeypatch.setattr(
        tokenizers, "load_tokenizer", lambda _: downloaded.wait(60) and load_tokenizer(FOLDER)
    )
    async with AsyncExitStack() as stack:
        placer, _ = await start(stack, worker("a0"), worker("a1"))
        one, two = [await place(placer, " river" * 100) for _ in range(2)]
        assert one.decode.worker == two.decode.worker
        assert two.decode.predicted_hit > 0
        downloaded.set()
        await eventually(lambda: placer.resolve("m").tokenizer)
        assert (await place(placer, " river" * 100)).prompt_tokens == 100


async def test_a_prompt_is_tokenized_only_if_a_policy_in_use_reads_it():
    blind = PolicySettings(PolicyName.ROUND_ROBIN)
    async with AsyncExitStack() as stack:
        placer, _ = await start(stack, worker("c0"), worker("g0"), context=blind, generation=blind)
        await eventually(lambda: placer.resolve("m").tokenizer)
        assert (await place(placer, " river" * 100)).prompt_tokens == 150  # A guess from its size.
        placer.apply(Update(revision=2, workers=(worker("a0"),), departures={"g0": Departure.LEFT}))
        assert (await place(placer, " river" * 100)).prompt_tokens == 100


async def test_a_large_prompt_is_read_off_the_loop():
    async with AsyncExitStack() as stack:
        placer, _ = await start(stack, worker("a0"))
        await eventually(lambda: placer.resolve("m").tokenizer)
        large = asyncio.create_task(place(placer, " river" * 300_000))
        await asyncio.sleep(0)
        await place(placer)
        assert not large.done()
        assert (await large).prompt_tokens == 300_000


@pytest.mark.parametrize("just_placed", [False, True])
async def test_a_request_cancelled_in_the_queue_leaves_nothing_booked(just_placed):
    async with AsyncExitStack() as stack:
        placer, _ = await start(stack, worker("a0"))
        for placement in [await place(placer, [n] * 5) for n in range(6)]:
            await asyncio.sleep(0.05)  # The worker's prefill, one request after another.
            placement.decode.prefilled()
            placement.release()
        running = await place(placer, [9] * 50_000)
        waiting = asyncio.create_task(place(placer, [7]))
        await eventually(lambda: placer.describe().queued == 1)
        if just_placed:
            running.release()
        waiting.cancel()
        await asyncio.gather(waiting, return_exceptions=True)
        running.release()
        status = placer.describe()
        assert status.queued == status.workers["a0"].requests == 0


async def test_a_reader_learns_of_revisions_bookings_and_progress():
    async with AsyncExitStack() as stack:
        placer, replica = await start(stack, worker("a0"))
        load = await stack.enter_async_context(ClusterLoad(None))
        load.follow([replica])
        assert load.holding("a0", 1) == ["one"]
        await eventually(lambda: not load.holding("a0", 1))
        placement = await place(placer)
        placer.apply(Update(revision=2))
        await eventually(lambda: load.reports["one"].revision == 2)
        assert load.holding("a0", 2) == ["one"]
        placer.note_progress("a0")
        await eventually(lambda: load.reports["one"].workers["a0"].progress == 1)
        placement.release()
        await eventually(lambda: not load.holding("a0", 2))


async def test_progress_is_not_reported_again_just_after_a_peer_has(monkeypatch):
    async with AsyncExitStack() as stack:
        one, first = await start(stack, worker("a0"))
        two, second = await start(stack, worker("a0"), name="two")
        two.apply(Update(revision=2, replicas=(first, second)))
        await eventually(lambda: two.describe().peers == ["one"])
        never = two.peers_saw_progress("a0")
        one.note_progress("a0")
        await eventually(lambda: two.peers_saw_progress("a0") > never)
        for later, reported in ((0.0, 0), (MAX_PROGRESS_PERIOD, 1)):
            monkeypatch.setattr(two, "now", lambda t=later: two.peers_saw_progress("a0") + t)
            two.note_progress("a0")
            assert two._router.workers["a0"].progress == reported


async def test_a_peers_load_counts_on_a_worker_that_we_hear_of_later():
    async with AsyncExitStack() as stack:
        one, first = await start(stack, worker("a0"))
        two, second = await start(stack, name="two")
        await place(one)
        two.apply(Update(revision=2, replicas=(first, second)))
        await eventually(lambda: two.describe().peers == ["one"])
        two.apply(Update(revision=3, workers=(worker("a0"),)))
        assert rank(two, "a0").active_requests == 1
        two.apply(Update(revision=4, replicas=(second,)))
        assert rank(two, "a0").active_requests == 0


async def test_with_many_peers_reports_are_spaced_out_after_a_first_burst():
    sent = asyncio.Queue()
    timer, began = ReportTimer(lambda: sent.put_nowait(time.monotonic())), time.monotonic()
    for _ in range(6):
        timer.soon(peers=100)
        last = await sent.get()
    assert last - began > 0.35  # Two at once, and then ten a second.


async def test_a_lone_replica_keeps_nothing_of_workers_that_have_left():
    async with AsyncExitStack() as stack:
        placer, _ = await start(stack)
        before = remembered()
        for number in range(1000):
            name = f"a{number}"
            placer.apply(Update(revision=1, workers=(worker(name),)))
            (await place(placer)).release()
            placer.note_progress(name)
            placer.peers_saw_progress(name)
            placer.apply(Update(revision=1, departures={name: Departure.LEFT}))
        assert remembered() <= before


def remembered():
    gc.collect()
    return sum(type(each) in (TrackedWorker, WorkerActivity) for each in gc.get_objects())
