"""The Responses API, which is passed on to an aggregated worker that serves it."""

import time
from contextlib import suppress

from proxy.api.front_end import ParsedRequest, ResponseWriter
from proxy.api.openai.completions import passed_on
from proxy.engines.openai import ResponsesTranscript
from proxy.engines.transcript import Transcript
from proxy.protocol.errors import ApiError, bad_field
from proxy.protocol.fields import Fields, decode_fields, encode, given, raw
from proxy.protocol.sse import named_frame

_STATEFUL = ("previous_response_id", "conversation", "background")


def parse(fields: Fields) -> ParsedRequest:
    for name in _STATEFUL:
        if given(fields, name):
            raise bad_field(name, "needs stored responses, and the next request may go elsewhere")
    parsed = passed_on(b"/v1/responses", fields)
    parsed.writer, parsed.transcript_type = _Writer(), ResponsesTranscript
    return parsed


class _Writer(ResponseWriter):
    def ending(self) -> bytes:
        return b""

    def failure(self, error: ApiError, transcript: Transcript | None) -> bytes:
        """As OpenAI ends a failed stream. Its SDKs raise on the first event, and agents read on."""
        response: Fields = {
            "id": raw("resp_failed"),
            "object": raw("response"),
            "created_at": raw(int(time.time())),
            "output": raw([]),
        }
        number = 0
        if isinstance(transcript, ResponsesTranscript):
            with suppress(ValueError):
                response |= decode_fields(transcript.response)
            number = transcript.next_number
        reason = {"code": error.code or "server_error", "message": error.message}
        response |= {"status": raw("failed"), "error": raw(reason)}
        details = reason | {"param": error.param, "error": error.fields}
        failed = _event("response.failed", number + 1, response=response)
        return _event("error", number, **details) + failed


def _event(kind: str, number: int, **fields: object) -> bytes:
    return named_frame(kind, encode({"type": kind, **fields, "sequence_number": number}))
