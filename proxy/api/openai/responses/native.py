"""Passes a request that no chat can carry to an aggregated worker's own `/v1/responses`."""

import time
from contextlib import suppress

from proxy.api.front_end import ParsedRequest, ResponseWriter
from proxy.api.openai.completions import passed_on
from proxy.api.openai.responses.events import failure_events
from proxy.api.openai.responses.writer import with_overflow_code
from proxy.engines.openai import ResponsesTranscript
from proxy.engines.transcript import Transcript
from proxy.protocol.chunks import Json
from proxy.protocol.errors import ApiError
from proxy.protocol.fields import Fields, decode_fields


def parse(fields: Fields, refusal: ApiError) -> ParsedRequest:
    """`refusal` is translation's, which the client gets if the model has no such worker."""
    parsed = passed_on(b"/v1/responses", fields)
    parsed.writer, parsed.transcript_type = _Writer(refusal), ResponsesTranscript
    return parsed


class _Writer(ResponseWriter):
    def __init__(self, refusal: ApiError) -> None:
        self._refusal = refusal

    def ending(self) -> bytes:
        return b""

    def reworded(self, error: ApiError) -> ApiError:
        if error.code == "no_suitable_worker":
            reason = "The model has no aggregated worker that serves `/v1/responses` by itself."
        elif error.status == 404 and error.code != "model_not_found":
            reason = f"An aggregated worker's own `/v1/responses` gave a 404: {error.message}"
        else:
            return with_overflow_code(error)
        return self._refusal.saying(f"{self._refusal.message} {reason}")

    def failure(self, error: ApiError, transcript: Transcript | None) -> bytes:
        response: Json = {
            "id": "resp_failed",
            "object": "response",
            "created_at": int(time.time()),
            "output": [],
        }
        number = 0
        if isinstance(transcript, ResponsesTranscript):
            with suppress(ValueError):
                response |= decode_fields(transcript.response)
            number = transcript.next_number
        return failure_events(error, number, response)
