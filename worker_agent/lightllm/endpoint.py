"""One HTTP request that is answered over time, and whose caller may leave at any moment."""

import logging
from collections.abc import Awaitable, Callable, Iterable

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from worker_agent.lightllm.failures import BridgeError
from worker_agent.lightllm.unpickling import MAX_BYTES

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 2 * MAX_BYTES  # What a frame can carry to the worker, with room for escapes.
CALLER_LEFT = 499

_encode = msgspec.json.Encoder().encode


class Caller:
    """The HTTP client of one request: reads its body, streams to it, and sees it leave."""

    def __init__(self, request: Request, send: Send) -> None:
        self.request = request
        self._send = send
        self._streaming = False

    async def body(self) -> bytes:
        body = bytearray()
        try:
            async for piece in self.request.stream():
                body += piece
                if len(body) > MAX_BODY_BYTES:
                    raise BridgeError(413, f"The request is larger than {MAX_BODY_BYTES} bytes.")
        except ClientDisconnect:
            raise _caller_left() from None
        return bytes(body)

    async def disconnect(self) -> BridgeError:
        """Wait until the caller has left."""
        while (await self.request.receive())["type"] != "http.disconnect":
            pass
        return _caller_left()

    async def stream(self, events: Iterable[object]) -> None:
        """The headers wait for the first event, so that a failure before it has a status."""
        if not self._streaming:
            self._streaming = True
            await self._start(200, b"text/event-stream; charset=utf-8")
        await self._write(b"".join(map(_event, events)), more=True)

    async def finish(self, reply: object) -> None:
        if self._streaming:
            await self._write(b"data: [DONE]\n\n")
        else:
            await self._reply(200, reply)

    async def fail(self, failure: BridgeError) -> None:
        if self._streaming:
            await self._write(_event(failure.body))
        else:
            await self._reply(failure.status, failure.body)

    async def _reply(self, status: int, reply: object) -> None:
        await self._start(status, b"application/json")
        await self._write(_encode(reply))

    async def _start(self, status: int, content_type: bytes) -> None:
        headers = [(b"content-type", content_type)]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def _write(self, data: bytes, *, more: bool = False) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": more})


class Endpoint:
    """Serves a handler that returns its JSON reply, streams events, or raises `BridgeError`."""

    def __init__(self, handler: Callable[[Caller], Awaitable[object]]) -> None:
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        caller = Caller(Request(scope, receive), send)
        try:
            await caller.finish(await self._handler(caller))
        except BridgeError as failure:
            if failure.status >= 500:  # A proxy keeps only the status.
                log.warning("%s failed: %s", scope["path"], failure)
            await caller.fail(failure)


def _event(event: object) -> bytes:
    return b"data: %b\n\n" % _encode(event)


def _caller_left() -> BridgeError:
    return BridgeError(CALLER_LEFT, "The caller has left.")
