"""A prefill or decode worker's link to its master: two websockets, and real pickles.

Like LightLLM, it runs whatever its master pickles. It dials only loopback.
"""

import asyncio
import json
import logging
import pickle
import sys
from contextlib import suppress
from typing import Any, NoReturn

import msgspec
from websockets import WebSocketException
from websockets.asyncio.client import ClientConnection, connect

from devengine.contracts.call import read_prompts
from devengine.contracts.contract import Json, convert
from devengine.contracts.lightllm.classes import FinishStatus, ObjType, classes_of
from devengine.contracts.lightllm.generation import Parameters, Speller, token_load
from devengine.contracts.lightllm.paged import PagedFlow
from devengine.contracts.lightllm.parameters import NEW
from devengine.core.errors import Cut, EngineFailed, Refused, TransferFailed
from devengine.core.model import Token
from devengine.core.sequence import SequenceState, Step
from devengine.core.worker import Worker

logger = logging.getLogger(__name__)

REDIAL_SECONDS = 0.2  # LightLLM waits 10 s.
HEARTBEAT_SECONDS = 15

_STATUSES = {None: 0, "stop": 1, "length": 2, "abort": 3, "error": 4}


class Node:
    def __init__(self, worker: Worker, release: str, start_arguments: Json) -> None:
        self._worker = worker
        self._release = release
        self._mode = start_arguments["run_mode"]
        self._address = f"{worker.settings.host}:{worker.port}"
        self._master = f"ws://127.0.0.1:{worker.settings.pd_master_port + worker.index}"
        self._reports: asyncio.Queue[object] = asyncio.Queue()  # As long as the open answers.
        self._statuses: asyncio.Queue[object] = asyncio.Queue()
        self._requests: dict[int, asyncio.Task[None]] = {}
        classes = classes_of(release)
        sys.modules.update(classes.modules())
        self._flow = PagedFlow(worker, classes, self._reports.put_nowait, self._statuses.put_nowait)
        self._greeting = {
            "node_id": self._flow.node_id,
            "client_ip_port": self._address,
            "mode": self._mode,
            "start_args": start_arguments,
        }

    async def run(self) -> NoReturn:
        async with asyncio.TaskGroup() as group:
            if self._worker.settings.role == "generation":
                group.create_task(self._send_statuses())
            while True:
                try:
                    async with self._dial("/pd_register") as self._socket:
                        await self._obey_master()
                except* (OSError, WebSocketException):
                    pass
                except* Exception:
                    logger.exception("Hanging up on the master")
                await asyncio.sleep(REDIAL_SECONDS)

    def _dial(self, path: str) -> connect:
        return connect(self._master + path, compression=None, max_size=2**24, proxy=None)

    async def _send_statuses(self) -> NoReturn:
        """Only a send shows that this socket is dead, and the status that shows it is lost."""
        while True:
            with suppress(OSError, WebSocketException):
                async with self._dial("/kv_move_status") as socket:
                    while True:
                        await socket.send(pickle.dumps(await self._statuses.get()))
            await asyncio.sleep(REDIAL_SECONDS)

    async def _obey_master(self) -> NoReturn:
        await self._socket.send(json.dumps(self._greeting))
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._send_reports(self._socket))
                while True:
                    self._take(pickle.loads(await self._socket.recv(decode=False)))
        finally:
            if self._release == NEW:  # The older release lets them run.
                for request in self._requests.values():
                    request.cancel()

    async def _send_reports(self, socket: ClientConnection) -> NoReturn:
        while True:
            try:
                async with asyncio.timeout(HEARTBEAT_SECONDS if self._release == NEW else None):
                    report = await self._reports.get()
            except TimeoutError:
                report = (ObjType.HEARTBEAT,)
            await socket.send(pickle.dumps(report))

    def _take(self, message: tuple[Any, ...]) -> None:
        match message:
            case ObjType.REQ, (prompt, sampling_params, _):
                group = sampling_params.group_request_id
                serving = self._serve(group, prompt, sampling_params.as_parameters())
                self._requests[group] = asyncio.create_task(serving)
                self._requests[group].add_done_callback(lambda _: self._requests.pop(group, None))
            case ObjType.ABORT, group:
                self._worker.stats.abort_calls += 1
                if group in self._requests:
                    self._requests[group].cancel()
            case ObjType.PD_REQ_DECODE_NODE_INFO, group, decode_node:
                self._flow.take_decode_node(group, decode_node)

    async def _serve(self, group: int, prompt: str | list[int], parameters: Json) -> None:
        worker = self._worker
        body = msgspec.json.encode({"inputs": prompt, "parameters": parameters})
        worker.requests.add("/pd_register", {}, body)
        faults = worker.faults.for_next_request()
        with (
            self._worker.stats.counting(),
            suppress(Refused),
        ):  # The master is not told of a refusal.
            await asyncio.sleep(faults.header_delay)
            if faults.status:
                raise Refused("Injected failure")
            [ids] = read_prompts(worker.model, prompt)
            worker.output_limit(ids, parameters["max_new_tokens"])
            await self._generate(group, convert(parameters, Parameters).job(worker, ids, faults))

    async def _generate(self, group: int, job: SequenceState) -> None:
        speller = Speller(self._worker, job)

        async def emit(step: Step) -> None:
            text, metadata = speller.spell(step)
            metadata["node_mode"] = self._mode
            if self._worker.settings.role == "context":
                metadata["prompt_ids"] = job.prompt.tolist()
            token = (group, text, metadata, FinishStatus(_STATUSES[step.finish_reason]))
            usage = max(token_load(self._worker))
            load = {"total_token_usage_rate": usage, "client_ip_port": self._address}
            self._reports.put_nowait((ObjType.TOKEN_PACKS, [token], load))

        try:
            await self._flow.run(group, job, emit)
        except EngineFailed as failure:
            if self._release == NEW:
                await emit(Step(None, finish_reason="error"))
            elif isinstance(failure, TransferFailed):  # The older release has no status for it.
                await emit(Step(Token(0, 0.0), finish_reason="stop"))
        except Cut:
            await self._socket.close()
