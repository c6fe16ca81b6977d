"""Why the bridge did not finish a request."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any


class BridgeError(Exception):
    """A proxy passes a 4xx on to its client, and tries other workers after a 5xx."""

    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    def copy(self) -> "BridgeError":
        """Without the traceback, which keeps a request's prompt alive."""
        return BridgeError(self.status, str(self), param=self.param, code=self.code)

    @property
    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        code = self.code or self.status  # Inside a stream, nothing else tells the status.
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": code}}


def bad_field(name: str, problem: str) -> BridgeError:
    return BridgeError(400, f"`{name}` {problem}.", param=name)


def too_long(prompt_tokens: int, max_model_len: int) -> BridgeError:
    message = f"The prompt has {prompt_tokens} tokens, and the context holds {max_model_len}."
    return BridgeError(400, message, code="context_length_exceeded")


@asynccontextmanager
async def within(seconds: float, otherwise: str) -> AsyncIterator[None]:
    """A deadline, whose failure says what did not happen."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise BridgeError(504, f"{otherwise} within {seconds:g} s.") from None
