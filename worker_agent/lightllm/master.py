"""The two websockets on which a LightLLM worker talks to the bridge as its master."""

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
from controlplane.tasks import Coro, race
from worker_agent.lightllm import messages
from worker_agent.lightllm.failures import BridgeError
from worker_agent.lightllm.handshake import Handshake, ProtocolVersion
from worker_agent.lightllm.messages import DecodeNode, PromptIds, Rejection, group_of
from worker_agent.lightllm.pending import PendingRequest, PendingRequests, Slot
from worker_agent.lightllm.sampling import Sampling
from worker_agent.lightllm.unpickling import MAX_BYTES, RefusedPickle

log = logging.getLogger(__name__)

HANDSHAKE_TIMEOUT = 10.0  # A worker sends it as soon as it has connected.
CLOSE_TIMEOUT = 1.0  # On loopback, only a frozen worker takes longer to agree.
MAX_REASON_BYTES = 123  # What a close frame holds.
# After a failed transfer, older builds make up token 0 with logprob 0.0 and a normal stop. It is
# the first token, or the second if prefill's has arrived. Later, that is the model's own token.
TOKENS_OF_A_TRANSFER = 2


@dataclass(frozen=True)
class WorkerSession:
    """A worker's `/pd_register` socket, from its handshake on."""

    socket: ServerConnection
    handshake: Handshake
    protocol: ProtocolVersion

    async def start(
        self, request: PendingRequest, prompt: str | list[int], sampling: Sampling
    ) -> None:
        frame = messages.request(request.group, prompt, sampling)
        if len(frame) > MAX_BYTES:
            raise BridgeError(413, f"The prompt is larger than LightLLM's {MAX_BYTES} bytes.")
        request.running = True
        if self.handshake.hides_failed_transfers:
            request.doubtful_tokens = TOKENS_OF_A_TRANSFER
        await self._send(frame)

    async def direct(self, request: PendingRequest, node: DecodeNode) -> None:
        """Tell a prefill worker where to send the request's KV."""
        await self._send(messages.decode_node(request.group, node, self.protocol))

    def stop(self, request: PendingRequest) -> None:
        if request.running:
            request.running = False
            broadcast([self.socket], messages.abort(request.group))  # The send that does not wait.

    async def _send(self, frame: bytes) -> None:
        try:
            await self.socket.send(frame)
        except ConnectionClosed:
            raise _worker_left() from None


class Master:
    def __init__(self, requests: PendingRequests, assumed: ProtocolVersion | None) -> None:
        self.status_lost = asyncio.Event()  # A `/kv_move_status` socket has closed.
        self._requests = requests
        self._assumed = assumed
        self._arrival = Slot[WorkerSession | DetectionError]()

    async def session(self) -> WorkerSession:
        """Wait for a worker. Raises `DetectionError` if its protocol is not one of ours."""
        arrival = await self._arrival.get()
        if isinstance(arrival, DetectionError):
            raise arrival
        return arrival

    async def until_lost(self, session: WorkerSession) -> str:
        """Wait until either of the worker's sockets closes, and say which."""
        waits: list[Coro] = [session.socket.wait_closed(), self.status_lost.wait()]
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
            async with asyncio.timeout(HANDSHAKE_TIMEOUT):
                handshake = msgspec.json.decode(await connection.recv(), type=Handshake)
            session = WorkerSession(connection, handshake, handshake.protocol(self._assumed))
        except (TimeoutError, ValueError, RecursionError) as error:
            await _refuse(connection, f"unknown LightLLM protocol: no valid greeting: {error}")
        except DetectionError as error:
            await _refuse(connection, str(error))
            self._arrival.put(error)
        else:
            await self._follow_reports(session)

    async def _follow_reports(self, session: WorkerSession) -> None:
        if self._arrival.value is not None:
            reason = "a bridge serves one worker, which must have --httpserver_workers 1"
            await _refuse(session.socket, reason)
            return
        self._arrival.put(session)
        try:
            await _read(session.socket, self._take_report)
        finally:
            self._arrival = Slot()
            self._requests.fail_all(_worker_left())

    async def _follow_statuses(self, connection: ServerConnection) -> None:
        try:
            await _read(connection, self._take_status)
        finally:
            self.status_lost.set()

    def _take_report(self, frame: bytes) -> None:
        match messages.read_report(frame):
            case list(tokens):
                for token in tokens:
                    if request := self._requests.get(group_of(token.sub_id)):
                        request.add(token)
            case PromptIds(group, ids) if request := self._requests.get(group):
                request.prompt_ids.put(ids)
            case Rejection(group, busy) if request := self._requests.get(group):
                status, what = (503, "is busy") if busy else (502, "failed; its log says why")
                request.failure.put(BridgeError(status, f"The LightLLM worker {what}."))

    def _take_status(self, frame: bytes) -> None:
        group, node = messages.read_status(frame)
        if request := self._requests.get(group):
            request.decode_node.put(node)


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


def _worker_left() -> BridgeError:
    return BridgeError(502, "The LightLLM worker closed its websocket.")
