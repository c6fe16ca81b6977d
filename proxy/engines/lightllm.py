"""LightLLM. Its agent's bridge gives a prefill or decode worker SGLang's hand-off."""

import msgspec

from controlplane.workers import Worker
from proxy.engines import sglang
from proxy.engines.adapter import Destination, LegSender, WorkerResponse
from proxy.engines.transcript import (
    FINISH,
    OUTPUT,
    Event,
    Transcript,
    Usage,
    check_reason,
    decode_event,
)
from proxy.protocol.errors import bad_field
from proxy.protocol.fields import NULL, Fields


class Adapter(sglang.Adapter):
    dialect = msgspec.structs.replace(
        sglang.Adapter.dialect, grammar={"guided_json", "guided_grammar", "regular_constraint"}
    )

    async def disaggregated(self, legs: LegSender, prefill: Destination) -> WorkerResponse:
        if legs.sequence.request.needs_tool_parser:
            raise bad_field("tools", "needs an aggregated worker: LightLLM's pairs parse no calls")
        return await super().disaggregated(legs, prefill)

    def chat_from_ids(self, worker: Worker, ids: msgspec.Raw) -> Fields:
        return {}

    def turn_from_message(self) -> Fields:
        return {}


class _Counts(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    count_output_tokens: int | list[int] | None = None  # A list has one for each sample.

    @property
    def usage(self) -> Usage:
        output = self.count_output_tokens
        return Usage(self.prompt_tokens, None, sum(output) if isinstance(output, list) else output)


class _GenerateEvent(msgspec.Struct, gc=False):
    token: _Counts | None = None
    finished: bool = False
    finish_reason: str | None = None
    generated_text: msgspec.Raw = NULL  # TGI's last event has all of it.
    error: msgspec.Raw = NULL


_GENERATE_EVENT = msgspec.json.Decoder(_GenerateEvent)


class GenerateStreamTranscript(Transcript):
    """For a whole LightLLM server's `/generate_stream`, which has no `[DONE]`."""

    __slots__ = ()

    @classmethod
    def check_whole(cls, worker: Worker, body: bytes) -> Usage | None:
        try:
            return msgspec.json.decode(body, type=_Counts).usage
        except (ValueError, RecursionError):
            return None

    def note(self, data: bytes) -> Event:
        event: _GenerateEvent | None = decode_event(_GENERATE_EVENT, data, self.worker)
        if event is None:
            return OUTPUT
        self.usage = event.token.usage if event.token else self.usage
        check_reason(self.worker, event.finish_reason)
        return FINISH if event.finished or event.generated_text != NULL else OUTPUT
