"""The instant between a prefill's answer and the decode leg. Only a test in-process hits it."""

import asyncio
from contextlib import asynccontextmanager, suppress

from controlplane.capabilities import Engine
from controlplane.registry.view import Update
from controlplane.workers import Role, Worker
from proxy.budget import Account
from proxy.engines.openai_transcript import OpenAiTranscript
from proxy.lifecycle.attempt import Attempt
from proxy.lifecycle.dispatcher import Dispatcher
from proxy.lifecycle.relays import WholeRelay
from proxy.lifecycle.retries import RetrySettings
from proxy.placement import Placer, RoutingSettings
from proxy.protocol.chunks import COMPLETIONS
from proxy.protocol.fields import raw
from proxy.request import InferenceRequest
from proxy.upstream.pools import UpstreamSettings, WorkerPools
from tests.controlplane.detection.servers import Server
from tests.harness import eventually
from tests.proxy.engines.test_vllm import OLD_TICKET, answering


@asynccontextmanager
async def left_as_prefill_ends(monkeypatch, prefill, decode, **record):
    roles = {prefill: Role.PREFILL, decode: Role.DECODE}
    workers = tuple(Worker(id=role, url=w.url, role=role, **record) for w, role in roles.items())
    placer, pools = Placer(RoutingSettings(), "test", None), WorkerPools(UpstreamSettings(), print)
    for follower in (placer, pools):
        follower.apply(Update(revision=1, workers=workers))
    fields = {"model": raw("simulated"), "prompt": raw("Hello"), "max_tokens": raw(500)}
    admitted = InferenceRequest(b"id", placer.resolve(None), False, Account.uncounted(), 0.0)
    sequence = admitted.sequence(COMPLETIONS, fields, b"x-request-id: id\r\n")
    send = Attempt.send

    def send_and_leave_at_the_answer(*arguments):
        exchange = send(*arguments)
        exchange.when_done(request.cancel)
        return exchange

    monkeypatch.setattr(Attempt, "send", send_and_leave_at_the_answer)
    dispatcher = Dispatcher(placer, pools, RetrySettings(), lambda _: None)
    request = asyncio.create_task(dispatcher.run(sequence, WholeRelay(OpenAiTranscript)))
    with suppress(asyncio.CancelledError):
        await request

    assert request.cancelled()
    yield
    for worker in workers:
        pools.to(worker).evict()


async def test_a_prefill_whose_client_leaves_as_it_ends_is_spent_on_one_token(stage, monkeypatch):
    prefill, decode = stage.cast("trtllm")
    async with left_as_prefill_ends(monkeypatch, prefill, decode):
        await eventually(lambda: decode.since("finished") == 1)
        assert decode.last_request()["body"]["max_tokens"] == 1
        assert prefill.since("pinned") == 0


async def test_that_token_is_decoded_on_a_named_rank_under_the_requests_id(monkeypatch):
    routes = {"/v1/completions": answering("a", "length", 0, OLD_TICKET)}
    with Server(routes) as prefill, Server(routes) as decode:
        async with left_as_prefill_ends(
            monkeypatch, prefill, decode, engine=Engine.VLLM, dp_ranks=2
        ):
            await eventually(lambda: decode.posts)
    ((headers, body),) = decode.posts
    assert (body["max_tokens"], headers["x-request-id"]) == (1, "id")
    assert headers["x-data-parallel-rank"] in ("0", "1")
