"""The instant between a ticket's arrival and its delivery, which only a test in-process can hit."""

import asyncio
from contextlib import suppress

from controlplane.registry.view import Update
from controlplane.workers import Role, Worker
from proxy.engines.transcript import OpenAiTranscript
from proxy.lifecycle.attempt import Attempt
from proxy.lifecycle.dispatcher import Dispatcher
from proxy.lifecycle.retries import RetrySettings
from proxy.placement import Placer, RoutingRequest, RoutingSettings
from proxy.protocol.fields import raw
from proxy.relay.whole import WholeRelay
from proxy.request import COMPLETIONS, Job
from proxy.timeline import Timeline
from proxy.upstream.pools import UpstreamSettings, WorkerPools
from tests.harness import eventually


async def test_a_ticket_whose_client_leaves_as_it_arrives_is_spent_on_one_token(stage, monkeypatch):
    context, generation = stage.cast("trtllm")
    roles = {context: Role.PREFILL, generation: Role.DECODE}
    workers = tuple(Worker(id=w.id, url=w.url, role=role) for w, role in roles.items())
    placer, links = Placer(RoutingSettings(), "test", None), WorkerPools(UpstreamSettings(), print)
    for follower in (placer, links):
        follower.apply(Update(revision=1, workers=workers))
    fields = {"model": raw("simulated"), "prompt": raw("Hello"), "max_tokens": raw(500)}
    job = Job(
        COMPLETIONS, fields, b"", False, placer.resolve(None), RoutingRequest(fields), Timeline(0.0)
    )
    send = Attempt.send

    def send_and_leave_at_the_answer(*arguments):
        exchange = send(*arguments)
        exchange.when_done(request.cancel)
        return exchange

    monkeypatch.setattr(Attempt, "send", send_and_leave_at_the_answer)
    dispatcher = Dispatcher(placer, links, RetrySettings(), lambda job: None)
    request = asyncio.create_task(dispatcher.run(job, WholeRelay(OpenAiTranscript)))
    with suppress(asyncio.CancelledError):
        await request

    assert request.cancelled()
    await eventually(lambda: generation.since("finished") == 1)
    assert generation.last_request()["body"]["max_tokens"] == 1
    assert context.since("pinned") == 0
    for worker in workers:
        links.to(worker).evict()
