"""Lets an ASGI application, such as Starlette, answer a request on the public port."""

from starlette.types import ASGIApp, Message

from proxy.http.parser import HttpRequest
from proxy.http.reply import Reply


async def call_asgi(app: ASGIApp, request: HttpRequest, reply: Reply) -> None:
    """The answer is gathered and sent whole, so this suits short answers only."""
    messages: list[Message] = []

    async def receive() -> Message:
        return {"type": "http.request", "body": request.body}

    async def send(message: Message) -> None:
        messages.append(message)

    scope = {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.4"},
        "http_version": "1.1",
        "method": request.method,
        "path": request.path,
        "query_string": request.query,
        "headers": list(request.headers.items()),
        "state": {"account": reply.account},
    }
    await app(scope, receive, send)
    start, *pieces = messages
    lines = [b"%b: %b\r\n" % (k, v) for k, v in start["headers"] if k != b"content-length"]
    body = b"".join(piece.get("body", b"") for piece in pieces)
    reply.send(start["status"], body, b"".join(lines))
