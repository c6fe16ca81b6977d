"""The instant between a prefill's answer and the decode leg. Only a test in-process hits it."""

import asyncio
from contextlib import suppress

from controlplane.registry.view import Update
from controlplane.workers import Role, Worker
from proxy.budget import Account
from proxy.engines.transcript import OpenAiTranscript
from proxy.lifecycle.attempt import Attempt
from proxy.lifecycle.dispatcher import Dispatcher
from proxy.lifecycle.relays import WholeRelay
from proxy.lifecycle.retries import RetrySettings
from proxy.placement import Placer, RoutingSettings
from proxy.protocol.chunks import COMPLETIONS
from proxy.protocol.fields import raw
from proxy.request import InferenceRequest
from proxy.upstream.pools import UpstreamSettings, WorkerPools
from tests.harness import eventually


async def test_a_prefill_whose_client_leaves_as_it_ends_is_spent_on_one_token(stage, monkeypatch):
    prefill, decode = stage.cast("trtllm")
    roles = {prefill: Role.PREFILL, decode: Role.DECODE}
    workers = tuple(Worker(id=w.id, url=w.url, role=role) for w, role in roles.items())
    placer, pools = Placer(RoutingSettings(), "test", None), WorkerPools(UpstreamSettings(), print)
    for follower in (placer, pools):
        follower.apply(Update(revision=1, workers=workers))
    fields = {"model": raw("simulated"), "prompt": raw("Hello"), "max_tokens": raw(500)}
    admitted = InferenceRequest(b"id", placer.resolve(None), False, Account.uncounted(), 0.0)
    sequence = admitted.sequence(COMPLETIONS, fields)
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
    await eventually(lambda: decode.since("finished") == 1)
    assert decode.last_request()["body"]["max_tokens"] == 1
    assert prefill.since("pinned") == 0
    for worker in workers:
        pools.to(worker).evict()
