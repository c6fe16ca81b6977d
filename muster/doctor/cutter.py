"""Stands between a private proxy and a worker, and breaks off one stream when told to.

The worker sees a client that leaves, and the proxy sees a worker that has failed.
"""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import httpx
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from controlplane.net import serving
from controlplane.net.causes import root_cause
from controlplane.tasks import alongside
from muster.doctor.private_proxy import LOOPBACK
from proxy.protocol.sse import EventScanner, EventTooLarge, data_of

EVENTS_BEFORE_CUT = 4  # A chat's role and a few tokens, with most of the answer still to come.

_FINISH = re.compile(rb'"finish_reason":\s*"|^\[DONE\]')


class Cutter:
    def __init__(self, url: str, worker_url: str, client: httpx.AsyncClient) -> None:
        self.url = url
        self.has_cut = False  # Since it was last armed. A short answer ends before the cut.
        self._armed = False
        self._worker_url = worker_url
        self._client = client

    def arm(self) -> None:
        """Cut the next stream."""
        self._armed, self.has_cut = True, False

    async def forward(self, request: Request) -> Response:
        headers = [(name, value) for name, value in request.headers.raw if name != b"host"]
        url, body = self._worker_url + request.url.path, await request.body()
        try:
            # The private proxy keeps the time.
            outgoing = httpx.Request(request.method, url, headers=headers, content=body)
            reply = await self._client.send(outgoing, stream=True)
        except httpx.HTTPError as error:
            return Response(root_cause(error), 502)
        kind = reply.headers.get("content-type", "")
        cuts = self._armed and kind.startswith("text/event-stream")
        self._armed &= not cuts
        pieces = self._until_cut(reply) if cuts else _whole(reply)
        closing = BackgroundTask(reply.aclose)
        return StreamingResponse(pieces, reply.status_code, {"content-type": kind}, None, closing)

    async def _until_cut(self, reply: httpx.Response) -> AsyncIterator[bytes]:
        scanner, passed, finished = EventScanner(), 0, False
        with suppress(EventTooLarge):
            async for piece in _whole(reply):
                for event in scanner.feed(piece):
                    if passed == EVENTS_BEFORE_CUT and not finished:
                        self.has_cut = True
                        return
                    data = data_of(event)
                    passed += bool(data)
                    finished |= bool(_FINISH.search(data))
                    yield event + b"\n\n"


@asynccontextmanager
async def cutter_before(worker_url: str) -> AsyncIterator[Cutter]:
    """It adds no key to what it passes on, so its port gives nobody anything."""
    listener = serving.bind(LOOPBACK, 0)
    async with serving.control_client(None) as client:
        cutter = Cutter(serving.http_url(LOOPBACK, listener.getsockname()[1]), worker_url, client)
        app = Starlette(routes=[Route("/{path:path}", cutter.forward, methods=["GET", "POST"])])
        async with alongside(serving.serve(app, listener, secret=None)):
            yield cutter


async def _whole(reply: httpx.Response) -> AsyncIterator[bytes]:
    """If the worker breaks off, the proxy finds that the answer is not complete."""
    with suppress(httpx.HTTPError):
        async for piece in reply.aiter_bytes():
            yield piece
