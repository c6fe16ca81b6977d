"""SGLang's and vLLM's ZMQ streams of KV events, with replay of what was missed.

Batches are numbered from 0 in each run of an engine, and nothing else marks a restart. So a number
alone proves little. A live batch is trusted if replay gave the very same one, or if it directly
follows the last one taken and that came live too. At any other, replay is asked what is true. Only
where replay cannot say are the numbers believed.
"""

import asyncio
import logging
import socket
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto
from typing import NamedTuple

import zmq
import zmq.asyncio

from controlplane.capabilities import Engine
from controlplane.detection import EventSource
from controlplane.kv_events.batches import UnchainedHashes, decode_batch
from controlplane.kv_events.events import MalformedEvent
from controlplane.kv_events.relay import CacheRelay
from controlplane.net.serving import is_wildcard
from controlplane.net.urls import authority

log = logging.getLogger(__name__)

IDLE_REPLAY = 2.0  # Only asking shows that the last batch before a quiet spell was lost.
REPLAY_SILENCE = 1.0  # Replay is served from memory, by a thread that looks ten times a second.
MAX_QUEUED_BATCHES = 10_000  # As many as engines keep for replay. ZMQ drops the rest: a gap.
MAX_BATCH_BYTES = 64 << 20  # A step that stores ten million tokens.

_END_OF_REPLAY = b"\xff" * 8


class _Batch(NamedTuple):
    number: int
    payload: bytes


class _Replay(Enum):
    CAUGHT_UP = auto()
    RESTARTED = auto()
    UNKNOWN = auto()  # It fell silent, or has never shown that it keeps any batch.


async def read_zmq_events(
    sources: tuple[EventSource, ...], engine: Engine, host: str, relay: CacheRelay
) -> None:
    """Read every rank of the engine on `host` into `relay`. Returns if its events are of no use."""
    context = zmq.asyncio.Context()
    context.linger = 0
    context.rcvhwm = MAX_QUEUED_BATCHES
    context.maxmsgsize = MAX_BATCH_BYTES
    try:
        async with asyncio.TaskGroup() as ranks:
            for source in sources:
                ranks.create_task(_Subscriber(context, source, engine, host, relay).run())
    except* UnchainedHashes:
        log.warning("This SGLang's KV events do not link blocks; routing will use its history")
    finally:
        context.destroy()


class _Subscriber:
    def __init__(
        self,
        context: zmq.asyncio.Context,
        source: EventSource,
        engine: Engine,
        host: str,
        relay: CacheRelay,
    ) -> None:
        self._context = context
        self._source = source
        self._engine = engine
        self._host = host
        self._relay = relay
        self._last_live: _Batch | None = None
        self._last_taken: _Batch | None = None
        # Hashes of the batches that replay gave and the live stream has yet to, by number.
        self._replayed: OrderedDict[int, int] = OrderedDict()
        self._keeps_history = False

    @property
    def _expected(self) -> int:
        return self._relay.expected(self._source.rank)

    async def run(self) -> None:
        with self._context.socket(zmq.SUB) as stream, _disconnections(stream) as disconnections:
            stream.subscribe(b"")
            dialled = await self._attach(stream)
            while True:
                await self._replay()
                while await stream.poll(int(IDLE_REPLAY * 1000)):
                    batch = _parse(await stream.recv_multipart())
                    if batch and not self._follow(batch):
                        queued = filter(None, map(_parse, await _queued(stream)))
                        await self._realign([batch, *queued])
                    # A socket with a backlog never suspends, and the lease must live.
                    await asyncio.sleep(0)
                # ZMQ hangs up on a batch that is over the limit, and then never dials again.
                if await _queued(disconnections) and dialled:
                    stream.disconnect(dialled)
                    stream.connect(dialled)

    async def _attach(self, stream: zmq.asyncio.Socket) -> str | None:
        """A publisher binds if its host is a wildcard. Otherwise it dials out, so we listen.

        Returns the endpoint that we dialled, if we did.
        """
        endpoint = self._source.endpoint
        host, port = _tcp_address(endpoint)
        if host:
            found = await asyncio.get_running_loop().getaddrinfo(
                host, port, type=socket.SOCK_STREAM
            )
            address = min(found)[4][0]  # IPv4 where there is a choice, as the publisher will.
            stream.ipv6 = ":" in str(address)
            # The port is taken if the engine bound a free one itself and reports it by address.
            with suppress(zmq.ZMQError):
                stream.bind(f"tcp://{authority(str(address), port)}")
                return None
        return self._connect(stream, endpoint)

    def _connect(self, sock: zmq.asyncio.Socket, endpoint: str) -> str:
        host, port = _tcp_address(endpoint)
        host = host or self._host
        sock.ipv6 = ":" in host  # Or "localhost" would mean ::1, where engines do not listen.
        dialled = f"tcp://{authority(host, port)}" if port else endpoint
        sock.connect(dialled)
        return dialled

    def _follow(self, batch: _Batch) -> bool:
        """Take or skip a live batch. False if nothing shows that it is of the run that we know."""
        if self._replayed.get(batch.number) == hash(batch.payload):
            del self._replayed[batch.number]
        elif self._last_live == self._last_taken and batch.number == self._expected:
            self._take(batch)
        else:
            return False
        self._last_live = batch
        return True

    async def _realign(self, backlog: list[_Batch]) -> None:
        """Replay is asked after these batches were sent, so where it answers, it knows better."""
        settled = await self._replay()
        for batch in backlog:
            if not self._follow(batch) and not settled:
                if batch.number < self._expected:
                    self._restart()
                    await self._replay()
                self._take(batch)
                self._last_live = batch
            await asyncio.sleep(0)

    async def _replay(self) -> bool:
        """Whether we now have all that the engine's present run has sent, as far as it keeps it."""
        if not (endpoint := self._source.replay_endpoint):
            return False
        if (outcome := await self._catch_up(endpoint)) is _Replay.RESTARTED:
            self._restart()
            outcome = await self._catch_up(endpoint)
        return outcome is _Replay.CAUGHT_UP

    async def _catch_up(self, endpoint: str) -> _Replay:
        """Ask for the last batch taken, too. If the engine has not sent that, it has restarted."""
        last, answered = self._last_taken, False
        # A new socket each time, so that the rest of an abandoned reply is never read as this one.
        with self._context.socket(zmq.DEALER) as dealer:
            self._connect(dealer, endpoint)
            await dealer.send_multipart([b"", (last.number if last else 0).to_bytes(8)])
            while await dealer.poll(int(REPLAY_SILENCE * 1000)):
                if not (batch := _parse(await dealer.recv_multipart())):
                    if not self._keeps_history:
                        break
                    return _Replay.RESTARTED if last and not answered else _Replay.CAUGHT_UP
                if last and batch.number == last.number and batch != last:
                    return _Replay.RESTARTED
                answered = self._keeps_history = True
                self._take_replayed(batch)
                await asyncio.sleep(0)
        return _Replay.UNKNOWN

    def _restart(self) -> None:
        self._relay.restart(self._source.rank)
        self._last_taken = None
        self._replayed.clear()

    def _take_replayed(self, batch: _Batch) -> None:
        if batch.number >= self._expected:
            self._replayed[batch.number] = hash(batch.payload)
            if len(self._replayed) > MAX_QUEUED_BATCHES:
                self._replayed.popitem(last=False)
            self._take(batch)

    def _take(self, batch: _Batch) -> None:
        if batch.number < self._expected:
            return  # Replay has just brought it.
        try:
            events = decode_batch(batch.payload, self._engine)
        except MalformedEvent as error:
            log.debug("Skipped a malformed batch of KV events: %s", error)  # The next shows a gap.
        else:
            self._relay.receive(self._source.rank, batch.number, events)
            self._last_taken = batch


@contextmanager
def _disconnections(stream: zmq.asyncio.Socket) -> Iterator[zmq.asyncio.Socket]:
    """A socket that gets a message each time that `stream` loses a connection."""
    with stream.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
        try:
            yield monitor
        finally:
            stream.disable_monitor()  # ZMQ's thread would block on an event that has no reader.


async def _queued(sock: zmq.asyncio.Socket) -> list[list[bytes]]:
    """The messages that have already arrived."""
    messages: list[list[bytes]] = []
    while len(messages) < MAX_QUEUED_BATCHES and await sock.poll(0):
        messages.append(await sock.recv_multipart())
        await asyncio.sleep(0)
    return messages


def _parse(frames: list[bytes]) -> _Batch | None:
    """Every release ends a message with its number and its payload, whatever comes before."""
    if len(frames) < 2 or len(frames[-2]) != 8 or frames[-2] == _END_OF_REPLAY:
        return None
    return _Batch(int.from_bytes(frames[-2]), frames[-1])


def _tcp_address(endpoint: str) -> tuple[str, int]:
    """The host is empty for a wildcard, and the port is 0 too for other transports."""
    host, _, port = endpoint.removeprefix("tcp://").rpartition(":")
    if not endpoint.startswith("tcp://") or not port.isdecimal():
        return "", 0
    return "" if host == "*" or is_wildcard(host) else host.strip("[]"), int(port)
