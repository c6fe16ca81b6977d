"""TensorRT-LLM's `/kv_cache_events`. Reading drains it, so a worker may have only one reader."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Annotated, NoReturn

import httpx
import msgspec

from controlplane.backoff import Backoff
from controlplane.detection import DetectionError
from controlplane.detection.client import InfoClient
from controlplane.detection.trtllm import server_info
from controlplane.feeds.cache import MAX_RANKS
from controlplane.kv_events.events import Cleared, Event, Removed, Stored
from controlplane.kv_events.relay import CacheRelay
from controlplane.net.serving import CONTROL_TIMEOUT
from controlplane.tokens.blocks import pack_tokens

log = logging.getLogger(__name__)

BUSY_PAUSE = 0.05  # Sooner than a conversation's next turn, and a buffer of 1,024 lasts that long.
IDLE_PAUSE = 1.0  # Proxies credit what they have just routed for longer than this.
IDLE_GROWTH = 1.25  # Events are then never later than a quarter of the lull before them.
BLOCKED = 1.5  # Older workers wait 2 s for events, and some serve nothing else meanwhile.
BLOCKING_PAUSE = 120.0  # For those, only traffic that bypasses the proxies is found by the clock.
ERROR_PAUSE = 60.0  # A worker without events answers with an error for ever.
MAX_REPLY_BYTES = 256 << 20  # Four million tokens. A longer reply is lost, and shows as a gap.

# A busy older worker holds its reply until events pause, and giving up would lose them all.
_POLL_TIMEOUT = httpx.Timeout(CONTROL_TIMEOUT, read=None)


class _Token(msgspec.Struct, gc=False):
    token_id: Annotated[int, msgspec.Meta(ge=0, lt=2**32)]


class _Block(msgspec.Struct):
    block_hash: int | str
    tokens: list[_Token]


class _Data(msgspec.Struct):
    type: str
    parent_hash: int | str | None = None
    blocks: list[_Block] = []
    block_hashes: list[int | str] = []


class _Message(msgspec.Struct):
    event_id: Annotated[int, msgspec.Meta(ge=0)]
    data: _Data
    window_size: int | None = None
    layer_group_id: int | None = None
    attention_dp_rank: Annotated[int, msgspec.Meta(ge=0, lt=MAX_RANKS)] | None = None


_replies = msgspec.json.Decoder(list[msgspec.Raw])
_messages = msgspec.json.Decoder(_Message)


class EventDecoder:
    """Turns replies into events. Where the worker does not give its block size, it is learned."""

    def __init__(self, relay: CacheRelay, block_tokens: int | None = None) -> None:
        self._relay = relay
        self._block_tokens = block_tokens or 0

    def decode(self, reply: bytes | bytearray) -> int:
        """Hand a reply's events to the relay, and count them."""
        items = _replies.decode(reply)
        for item in items:
            try:
                message = _messages.decode(item)
            except msgspec.DecodeError as error:
                log.debug("Skipped a malformed KV event: %s", error)  # The next one shows a gap.
            else:
                rank, events = message.attention_dp_rank or 0, self._translate(message)
                self._relay.receive(rank, message.event_id, events, cascade=True)
        return len(items)

    def _translate(self, message: _Message) -> list[Event]:
        data, group = message.data, (message.window_size, message.layer_group_id)
        if data.type == "created":
            return [Cleared()]
        if data.type == "removed":
            return [Removed(data.block_hashes, group=group)]
        if data.type == "stored" and (blocks := self._whole_blocks(data.blocks)):
            hashes = [block.block_hash for block in blocks]
            tokens = pack_tokens(token.token_id for block in blocks for token in block.tokens)
            size, window = self._block_tokens, message.window_size or math.inf
            return [Stored(data.parent_hash, hashes, tokens, size, group=group, window=window)]
        return []  # "updated" moves a block between memories or priorities. It stays reusable.

    def _whole_blocks(self, blocks: list[_Block]) -> list[_Block]:
        if not blocks:
            return []
        # Only a chain's last block can be partial, and block sizes are powers of two. A partial
        # block that passes for a whole one is dropped again when a longer one comes.
        first = len(blocks[0].tokens)
        if len(blocks) > 1 or first.bit_count() == 1:
            self._block_tokens = max(self._block_tokens, first)
        for index, block in enumerate(blocks):
            if not block.tokens or len(block.tokens) != self._block_tokens:
                return blocks[:index]
        return blocks


async def read_trtllm_events(
    client: httpx.AsyncClient,
    url: str,
    relay: CacheRelay,
    request_finished: Callable[[], Awaitable[object]],
) -> NoReturn:
    """Poll a worker's events into `relay` until cancelled.

    An older worker stalls when it is polled with no events waiting, and all its streams with it.
    So it is polled only while a proxy reads the relay's feed, and when `request_finished()`
    returns: blocks were stored then. If even so it stalls before it has sent a single event, its
    events are off, and it is left alone.
    """
    block_tokens = await _block_tokens(client, url)
    decoder = EventDecoder(relay, block_tokens)
    is_older = block_tokens is None  # Workers new enough to give their block size never stall.
    may_block, has_events = is_older, False
    errors = Backoff(IDLE_PAUSE, ERROR_PAUSE)
    pause = BUSY_PAUSE
    if is_older:
        await request_finished()  # An earlier reader may have drained it.
    while True:
        while is_older and not relay.feed.has_readers:
            await request_finished()
        began = time.monotonic()
        try:
            count = decoder.decode(await _poll(client, url))
        except (httpx.HTTPError, ValueError, RecursionError, msgspec.DecodeError) as error:
            log.debug("No KV events from %s: %r", url, error)
            await asyncio.sleep(errors.next_delay())
            continue
        if count:
            has_events = True
        else:
            may_block = is_older and time.monotonic() - began > BLOCKED
        if may_block and not has_events:
            await _leave_alone(url)
        if may_block:
            # Even a finished request may have stored nothing, and each wrong guess costs a stall.
            pause = BUSY_PAUSE if count else min(max(2 * pause, BLOCKED), BLOCKING_PAUSE)
            await asyncio.gather(asyncio.sleep(pause), _within(BLOCKING_PAUSE, request_finished))
        else:
            pause = BUSY_PAUSE if count else min(IDLE_GROWTH * pause, IDLE_PAUSE)
            await asyncio.sleep(pause)


async def _leave_alone(url: str) -> NoReturn:
    log.warning(
        "%s sends no KV events, and is not asked again, so routing will use its history. "
        "To have them, start it with kv_cache_config.event_buffer_max_size above 0. "
        "If it has that, its last request stored nothing new: restart its agent",
        url,
    )
    never: asyncio.Future[NoReturn] = asyncio.Future()
    await never


async def _poll(client: httpx.AsyncClient, url: str) -> bytearray:
    body = bytearray()
    async with client.stream("POST", url + "/kv_cache_events", timeout=_POLL_TIMEOUT) as reply:
        async for chunk in reply.raise_for_status().aiter_bytes():
            body += chunk
            if len(body) > MAX_REPLY_BYTES:
                raise ValueError(f"the reply is longer than {MAX_REPLY_BYTES} bytes")
    return body


async def _within(seconds: float, waiting: Callable[[], Awaitable[object]]) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await waiting()


async def _block_tokens(client: httpx.AsyncClient, url: str) -> int | None:
    backoff = Backoff(IDLE_PAUSE, ERROR_PAUSE)
    while True:
        try:
            info = await server_info(InfoClient(client, url))
            return info.tokens_per_block if info else None
        except DetectionError as error:
            log.debug("No KV events yet: %s", error)
            await asyncio.sleep(backoff.next_delay())
