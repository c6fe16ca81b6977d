"""Calls to workers, other than inference, that a client's request sets off."""

from collections.abc import AsyncIterator
from io import BytesIO

import httpx

from proxy.budget import MIB, Account
from proxy.http.send_queue import SLICE_BYTES, Piece

MAX_REPLY_BYTES = MIB  # The longest is SGLang's list of its settings, at tens of kilobytes.


async def fetch(
    client: httpx.AsyncClient,
    url: str,
    account: Account,
    body: bytes | list[Piece] | None = None,
    timeout: float | None = None,
) -> tuple[int, bytes]:
    """A GET, or a POST of `body`. Raises `httpx.HTTPError`, also for a reply that is too long."""
    pieces: list[Piece] = [body] if isinstance(body, bytes) else body or []
    headers = {"accept-encoding": "identity"}
    if body is not None:
        headers["content-length"] = str(sum(map(len, pieces)))
    async with client.stream(
        "GET" if body is None else "POST",
        url,
        content=None if body is None else _slices(pieces),
        headers=headers,
        timeout=timeout or client.timeout,
    ) as response:
        received = BytesIO()
        async for piece in response.aiter_raw():
            if received.tell() + len(piece) > MAX_REPLY_BYTES:
                raise httpx.DecodingError(f"the reply exceeds {MAX_REPLY_BYTES} bytes")
            account.hold(len(piece))
            received.write(piece)
        return response.status_code, received.getvalue()


async def _slices(pieces: list[Piece]) -> AsyncIterator[bytes]:
    for piece in pieces:
        for start in range(0, len(piece), SLICE_BYTES):
            yield bytes(piece[start : start + SLICE_BYTES])
