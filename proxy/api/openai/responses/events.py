"""The events of a Responses stream, each with its number."""

from collections.abc import Mapping

from proxy.protocol.errors import ApiError
from proxy.protocol.fields import encode
from proxy.protocol.sse import named_frame


def event(kind: str, number: int, **fields: object) -> bytes:
    return named_frame(kind, encode({"type": kind, **fields, "sequence_number": number}))


def failure_events(error: ApiError, number: int, response: Mapping[str, object]) -> bytes:
    """As OpenAI ends a failed stream. Its SDKs raise on the first event, and agents read on."""
    reason = {"code": error.code or "server_error", "message": error.message}
    failed = {**response, "status": "failed", "error": reason}
    first = event("error", number, **reason, param=error.param, error=error.fields)
    return first + event("response.failed", number + 1, response=failed)
