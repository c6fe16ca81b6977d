"""Delivers an answer that is not streamed."""

from proxy.budget import SMALL_BUFFER_BYTES
from proxy.engines.adapter import Answer
from proxy.engines.transcript import MALFORMED, Transcript
from proxy.lifecycle.attempt import Attempt
from proxy.protocol import outline
from proxy.protocol.fields import SMALL_BYTES
from proxy.request import Job
from proxy.upstream.faults import Cause, WorkerFault


class WholeRelay:
    __slots__ = ("_transcript_type", "body", "charged", "route_header")

    has_begun = False

    def __init__(self, transcript_type: type[Transcript]) -> None:
        self._transcript_type = transcript_type
        self.body = b""
        self.charged = 0  # To the request's account, for the body.
        self.route_header = b""

    async def carry(self, attempt: Attempt, answer: Answer) -> None:
        exchange, job = answer.exchange, attempt.job
        await exchange.wait()
        body = exchange.result()
        cached_tokens = self._transcript_type.check_whole(exchange.worker, body)
        if job.timeline.cached_tokens is None:
            job.timeline.cached_tokens = cached_tokens
        if answer.rewrite is not None:
            if len(body) > SMALL_BYTES:
                job.account.afford(outline.decoded_size(body))
            try:
                body = answer.rewrite(body)
            except MALFORMED:
                raise WorkerFault(exchange.worker, Cause.ERROR, "sent a malformed answer") from None
        if len(body) > SMALL_BUFFER_BYTES:
            exchange.discard()
            job.account.hold(len(body))
            self.charged = len(body)
        self.body, self.route_header = body, attempt.route_header

    async def remainder(self, job: Job, deadline: float) -> Job | None:
        return job  # The client has seen nothing, so all of it is still to do.
