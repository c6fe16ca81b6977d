"""The two websockets on which one LightLLM worker finds what it takes for its master."""

import asyncio
import logging
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

import msgspec
from websockets import CloseCode, ConnectionClosed, State
from websockets.asyncio.server import ServerConnection, broadcast, serve

from controlplane.detection import DetectionError
from controlplane.tasks import Job, race
from worker_agent.lightllm import messages
from worker_agent.lightllm.failures import Failure
from worker_agent.lightllm.handshake import Greeting, Protocol
from worker_agent.lightllm.messages import DecodeNode, PromptIds, Rejection, group_of
from worker_agent.lightllm.pending import Call, Calls, Slot
from worker_agent.lightllm.sampling import Sampling
from worker_agent.lightllm.unpickling import MAX_BYTES, RefusedPickle

log = logging.getLogger(__name__)

GREETING_TIMEOUT = 10.0  # A worker sends it as soon as it has connected.
CLOSE_TIMEOUT = 1.0  # On loopback, only a frozen worker takes longer to agree.
MAX_REASON_BYTES = 123  # What a close frame holds.


@dataclass(frozen=True)
class Session:
    """A worker's `/pd_register` socket, from its greeting on."""

    socket: ServerConnection
    greeting: Greeting
    protocol: Protocol

    async def start(self, call: Call, prompt: str | list[int], sampling: Sampling) -> None:
        frame = messages.request(call.group, prompt, sampling)
        if len(frame) > MAX_BYTES:
            raise Failure(413, f"The prompt is larger than LightLLM's {MAX_BYTES} bytes.")
        call.running = True
        await self._send(frame)

    async def direct(self, call: Call, node: DecodeNode) -> None:
        """Tell a prefill worker where to send the call's KV."""
        await self._send(messages.decode_node(call.group, node, self.protocol))

    def stop(self, call: Call) -> None:
        if call.running:
            call.running = False
            broadcast([self.socket], messages.abort(call.group))  # The send that does not wait.

    async def _send(self, frame: bytes) -> None:
        try:
            await self.socket.send(frame)
        except ConnectionClosed:
            raise _worker_left() from None


class Master:
    def __init__(self, calls: Calls, assumed: Protocol | None) -> None:
        self.status_lost = asyncio.Event()  # A `/kv_move_status` socket has closed.
        self._calls = calls
        self._assumed = assumed
        self._arrival = Slot[Session | DetectionError]()

    async def session(self) -> Session:
        """Wait for a worker. Raises `DetectionError` if its protocol is not one of ours."""
        arrival = await self._arrival.get()
        if isinstance(arrival, DetectionError):
            raise arrival
        return arrival

    async def until_lost(self, session: Session) -> str:
        """Wait until either of the worker's sockets closes, and say which."""
        waits: list[Job] = [session.socket.wait_closed(), self.status_lost.wait()]
        await race(*waits)
        route = "/kv_move_status" if session.socket.state is State.OPEN else "/pd_register"
        return f"its {route} websocket closed"

    async def listen(self, sock: socket.socket) -> NoReturn:
        async with serve(
            self._accept,
            sock=sock,
            origins=[None],  # Any web page may dial loopback, but it has to name its origin.
            compression=None,
            max_size=MAX_BYTES,
            ping_interval=None,  # A worker that tokenizes a long prompt answers no pings.
            close_timeout=CLOSE_TIMEOUT,
        ):
            never: asyncio.Future[NoReturn] = asyncio.Future()
            await never

    async def _accept(self, connection: ServerConnection) -> None:
        with suppress(ConnectionClosed):
            match connection.request and connection.request.path:
                case "/pd_register":
                    await self._register(connection)
                case "/kv_move_status":
                    await self._follow_statuses(connection)
                case _:
                    await _refuse(connection, "no such route")

    async def _register(self, connection: ServerConnection) -> None:
        try:
            async with asyncio.timeout(GREETING_TIMEOUT):
                greeting = msgspec.json.decode(await connection.recv(), type=Greeting)
            session = Session(connection, greeting, greeting.protocol(self._assumed))
        except (TimeoutError, ValueError, RecursionError) as error:
            await _refuse(connection, f"unknown LightLLM protocol: no valid greeting: {error}")
        except DetectionError as error:
            await _refuse(connection, str(error))
            self._arrival.put(error)
        else:
            await self._follow_reports(session)

    async def _follow_reports(self, session: Session) -> None:
        if self._arrival.value is not None:
            reason = "a bridge serves one worker, which must have --httpserver_workers 1"
            await _refuse(session.socket, reason)
            return
        self._arrival.put(session)
        try:
            await _read(session.socket, self._take_report)
        finally:
            self._arrival = Slot()
            self._calls.fail_all(_worker_left())

    async def _follow_statuses(self, connection: ServerConnection) -> None:
        try:
            await _read(connection, self._take_status)
        finally:
            self.status_lost.set()

    def _take_report(self, frame: bytes) -> None:
        match messages.read_report(frame):
            case list(tokens):
                for token in tokens:
                    if call := self._calls.get(group_of(token.sub_id)):
                        call.add(token)
            case PromptIds(group, ids) if call := self._calls.get(group):
                call.prompt_ids.put(ids)
            case Rejection(group, busy) if call := self._calls.get(group):
                status, what = (503, "is busy") if busy else (502, "failed; its log says why")
                call.failure.put(Failure(status, f"The LightLLM worker {what}."))

    def _take_status(self, frame: bytes) -> None:
        group, node = messages.read_status(frame)
        if call := self._calls.get(group):
            call.decode_node.put(node)


async def _read(connection: ServerConnection, take: Callable[[bytes], None]) -> None:
    try:
        while True:
            take(await connection.recv(decode=False))
    except RefusedPickle as error:
        await _refuse(connection, f"a pickle was refused: {error}")


async def _refuse(connection: ServerConnection, reason: str) -> None:
    log.warning("Closing a LightLLM websocket: %s", reason)
    brief = reason.encode()[:MAX_REASON_BYTES].decode(errors="ignore")
    await connection.close(CloseCode.POLICY_VIOLATION, brief)


def _worker_left() -> Failure:
    return Failure(502, "The LightLLM worker closed its websocket.")
