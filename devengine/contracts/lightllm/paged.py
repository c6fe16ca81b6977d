"""The paged flow within one worker: decode makes room, and prefill is told where that is.

LightLLM pushes KV pages. Here prefill calls the address in `agent_metadata` to say where it is,
and decode then pulls, as on every devengine.
"""

import asyncio
import pickle
import uuid
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any

from devengine.contracts.lightllm.classes import Classes, ObjType
from devengine.core.errors import TransferFailed
from devengine.core.sequence import Emit, SequenceState
from devengine.core.transfer import Address
from devengine.core.worker import Worker


class PagedFlow:
    def __init__(
        self,
        worker: Worker,
        classes: Classes,
        report: Callable[[object], None],
        report_status: Callable[[object], None],
    ) -> None:
        self.node_id = uuid.uuid4().int
        self._worker = worker
        self._classes = classes
        self._report = report
        self._report_status = report_status
        self._awaited: dict[int, asyncio.Future[Any]] = {}  # Word of each group's partner.
        self._doorbell: asyncio.Task[asyncio.Server] | None = None
        worker.outbox.admits_early_pullers = True

    async def run(self, group: int, job: SequenceState, emit: Emit) -> None:
        play = self._prefill if self._worker.settings.role == "context" else self._decode
        self._awaited[group] = asyncio.get_running_loop().create_future()
        try:
            await play(group, job, emit, self._worker.rank())
        finally:
            del self._awaited[group]

    def take_decode_node(self, group: int, decode_node: object) -> None:
        if not isinstance(decode_node, self._classes.decode_node):
            raise TypeError(f"not a {self._classes.decode_node.__name__}")
        self._tell(group, decode_node)

    async def _prefill(self, group: int, job: SequenceState, emit: Emit, rank: int) -> None:
        worker, engine = self._worker, self._worker.engines[rank]
        self._report((ObjType.PD_UPLOAD_PREFILL_PROMPT_IDS, group, job.prompt.tolist()))
        decode_node = await self._partner(group)
        if decode_node.request_id != group:
            raise worker.misuse("The decode node is another request's")
        if decode_node.ready_kv_len == len(job.prompt) - 1:
            return
        await self._ring(decode_node.agent_metadata, group)
        prefill = partial(engine.prefill, job)
        await engine.decode(
            await worker.outbox.meet(str(group), prefill, worker.source(rank)), emit
        )

    async def _decode(self, group: int, job: SequenceState, emit: Emit, rank: int) -> None:
        worker, engine = self._worker, self._worker.engines[rank]
        ready = len(engine.cache.lookup(job.prompt, None)) * engine.cache.block_size
        decode_node = self._classes.decode_node(
            self.node_id, 0, str(self.node_id), await self._own_address(), 16, b"", group, ready
        )
        self._report_status(self._classes.status(group, 0, pickle.dumps(decode_node)))
        if ready == len(job.prompt) - 1:
            await engine.generate(job, emit)
            return
        kv, parcel = await worker.fetch(job, rank, await self._partner(group), str(group))
        # Prefill was asked for one token, so it could not know that the answer may end by itself.
        first_token = None if job.sampling.open_ended else parcel.first_token
        await engine.decode(await engine.adopt(job, kv, first_token), emit)

    async def _partner(self, group: int) -> Any:
        try:
            async with asyncio.timeout(self._worker.settings.transfer_timeout):
                return await self._awaited[group]
        except TimeoutError:
            self._worker.stats.expired += 1
            raise TransferFailed("No partner came") from None

    def _tell(self, group: int, news: object) -> None:
        if group in self._awaited and not self._awaited[group].done():
            self._awaited[group].set_result(news)

    async def _own_address(self) -> bytes:
        if self._doorbell is None:
            opening = asyncio.start_server(self._answer_ring, self._worker.settings.host, 0)
            self._doorbell = asyncio.create_task(opening)
        host, port, *_ = (await asyncio.shield(self._doorbell)).sockets[0].getsockname()
        return f"{host} {port}".encode()

    async def _ring(self, agent_metadata: bytes, group: int) -> None:
        own_port = await self._worker.outbox.port()
        # Decode pulls from the address that rang, so that must be the one on which we listen.
        own_host = self._worker.settings.host
        source = None if own_host in ("", "0.0.0.0", "::") else (own_host, 0)
        try:
            host, port = agent_metadata.decode().split()
            _, writer = await asyncio.open_connection(host, int(port), local_addr=source)
        except (OSError, ValueError) as error:
            raise TransferFailed("The decode worker cannot be reached") from error
        with closing(writer):
            writer.write(f"{group} {own_port}\n".encode())

    async def _answer_ring(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        with closing(writer), suppress(OSError, ValueError):
            host = writer.get_extra_info("peername")[0]
            group, port = map(int, (await reader.readline()).split())
            self._tell(group, Address(host, port))
