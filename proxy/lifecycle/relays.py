"""Delivers a streamed answer, across as many workers as it takes."""

from msgspec import Raw

from proxy.engines.adapter import Answer
from proxy.engines.transcript import OpenAiTranscript, Transcript
from proxy.lifecycle.attempt import Attempt
from proxy.lifecycle.pump import Pump
from proxy.lifecycle.resume.resumption import Resumption
from proxy.lifecycle.resume.safety import CannotResume
from proxy.relay.outlet import Outlet
from proxy.request import Job


class StreamRelay:
    __slots__ = ("_outlet", "_prompt_ids", "_resumption", "_transcript_type", "transcript")

    def __init__(self, transcript_type: type[Transcript], outlet: Outlet) -> None:
        self._transcript_type = transcript_type
        self._outlet = outlet
        self._resumption: Resumption | None = None
        self._prompt_ids: Raw | None = None
        self.transcript: Transcript | None = None  # The client has this much of a failed attempt.

    @property
    def has_begun(self) -> bool:
        return bool(self._outlet.reply.status)

    async def carry(self, attempt: Attempt, answer: Answer) -> None:
        transcript = self._transcript_type(answer.exchange.worker)
        try:
            await Pump(attempt, answer, transcript, self._outlet, self._resumption).run()
        except BaseException:
            if attempt.started:
                self.transcript, self._prompt_ids = transcript, answer.prompt_ids
            raise
        if self._resumption is None:
            attempt.note_prefill(transcript.cached_tokens)
        elif isinstance(transcript, OpenAiTranscript):
            self._outlet.send(self._resumption.conclude(transcript))

    async def remainder(self, job: Job, deadline: float) -> Job | None:
        transcript = self.transcript
        if transcript is None:
            return job
        if not isinstance(transcript, OpenAiTranscript):
            if transcript.finished:
                return None
            raise CannotResume(transcript.hindrance)
        if self._resumption is None:
            self._resumption = await Resumption.begin(job, transcript, self._prompt_ids, deadline)
        self.transcript = self._prompt_ids = None
        rest, events = self._resumption.after(transcript)
        self._outlet.send(events)
        return rest
