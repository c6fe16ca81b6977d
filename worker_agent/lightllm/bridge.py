"""The bridge as an `EngineLink`: its worker is up when it dials in, and down when it hangs up."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import httpx
from starlette.applications import Starlette
from starlette.routing import BaseRoute

from controlplane.capabilities import Engine
from controlplane.detection import DetectionError, EngineInfo, NoAnswer
from controlplane.detection.client import InfoClient
from controlplane.detection.info import explicit_dtype, known
from controlplane.net import serving
from controlplane.net.urls import host_and_port
from controlplane.store import Store
from controlplane.tasks import alongside, race
from controlplane.workers import Role
from worker_agent.engine import EngineLink, ReadyEngine
from worker_agent.lightllm.completions import ModelInfo, read_model
from worker_agent.lightllm.failures import BridgeError
from worker_agent.lightllm.handshake import PROTOCOLS
from worker_agent.lightllm.legs import LegRunner
from worker_agent.lightllm.master import Master, WorkerSession
from worker_agent.lightllm.messages import new_group
from worker_agent.lightllm.pending import PendingRequests
from worker_agent.lightllm.rooms import PrefillBridges, RoomRoutes
from worker_agent.lightllm.routes import BridgeRoutes
from worker_agent.lightllm.sampling import SamplingFields
from worker_agent.settings import AgentSettings, BridgeSettings

log = logging.getLogger(__name__)

MASTER_HOST = "127.0.0.1"  # Never more: whoever connects is believed, and whoever listens, obeyed.
SELF_TEST_TIMEOUT = 2.0  # An idle worker answers at once. One that has to redial takes 10 s.
RETRY_PAUSE = 0.5

# Names every scalar that a request can set, so that a renamed one fails here and not later.
_SELF_TEST = (
    SamplingFields(min_tokens=1, temperature=0, seed=0, ignore_eos=False, stop=["."])
    .sampling()
    .with_scalars(presence_penalty=0, frequency_penalty=0, repetition_penalty=1)
    .with_scalars(max_new_tokens=1, add_special_tokens=False)
)


class Bridge:
    """An `EngineLink`, for as long as `run` runs."""

    def __init__(
        self,
        agent: AgentSettings,
        settings: BridgeSettings,
        agent_url: str,
        store: Store,
        client: httpx.AsyncClient,
        health_checks: EngineLink,
    ) -> None:
        """`client` and `health_checks` are for the worker's own HTTP port."""
        self._agent = agent
        self._timeout = settings.timeout
        self._client = client
        self._health_checks = health_checks
        self._master_socket = serving.bind(MASTER_HOST, settings.master_port)
        self._api_socket = serving.bind(agent.host, settings.http_port)
        host, self._agent_port = host_and_port(agent_url)
        self._url = serving.http_url(host, self._api_socket.getsockname()[1])

        self._requests = PendingRequests()
        self._master = Master(self._requests, PROTOCOLS.get(settings.protocol or ""))
        self._bridge_routes = BridgeRoutes()
        self._bridge_client = serving.control_client(agent.cluster_secret)
        self._prefill_bridges = PrefillBridges(store, self._bridge_client)
        rooms = RoomRoutes(self._requests, settings.timeout)
        self.routes: Sequence[BaseRoute] = [*rooms.routes, self._bridge_routes.round_route]

    async def run(self) -> NoReturn:
        log.info("Awaiting a LightLLM worker on %s:%d", *self._master_socket.getsockname())
        app, api_key = Starlette(routes=self._bridge_routes.routes), self._agent.worker_api_key
        listening = self._master.listen(self._master_socket)
        async with self._bridge_client, alongside(listening, self._prefill_bridges.run()):
            await serving.serve(app, self._api_socket, secret=api_key)

    async def up(self) -> ReadyEngine:
        while True:
            session = await self._master.session()
            if self._agent.role not in (None, session.handshake.role):
                mode = session.handshake.mode
                raise DetectionError(f"--role is {self._agent.role}, but the worker runs as {mode}")
            try:
                model = await self._inspect(session)
                await self._self_test(session)
            except (NoAnswer, BridgeError) as reason:
                log.warning("The LightLLM worker is not ready: %s", reason)
                await asyncio.sleep(RETRY_PAUSE)
                continue
            if session.handshake.role is Role.DECODE:
                self._prefill_bridges.needed.set()
            url, requests = self._agent.url, self._requests
            self._bridge_routes.runner = LegRunner(
                session, model, requests, self._prefill_bridges, self._client, url, self._timeout
            )
            return ReadyEngine(self._url, self._engine_info(session, model))

    async def down(self, ready: ReadyEngine, worker_id: str) -> str:
        assert self._bridge_routes.runner is not None
        reason = await race(
            self._master.until_lost(self._bridge_routes.runner.session),
            self._health_checks.down(ready, worker_id),
        )
        self._bridge_routes.runner = None
        return reason

    async def _inspect(self, session: WorkerSession) -> ModelInfo:
        """Read the model's details. Its card's length limit is preferred: it allows for memory."""
        arguments, server = session.handshake.start_args, InfoClient(self._client, self._agent.url)
        await server.body("/health")
        card = await server.model_card()
        elsewhere = str(self._agent.overrides.get("tokenizer", arguments.model_dir))
        name = str(self._agent.overrides.get("model", card.id))
        max_len = card.max_model_len or arguments.max_req_total_len
        return await asyncio.to_thread(read_model, name, max_len, arguments, Path(elsewhere))

    async def _self_test(self, session: WorkerSession) -> None:
        """Send a prompt of one token, which needs no partner.

        It shows that the worker can read our pickles. And a decode worker notices a dead
        `/kv_move_status` socket only when it has something to send there.
        """
        self._master.status_lost.clear()
        with self._requests.hold(new_group()) as request:
            prefills = session.handshake.role is Role.PREFILL
            reaction = request.prompt_ids if prefills else request.decode_node
            try:
                await session.start(request, [0], _SELF_TEST)
                with suppress(TimeoutError):
                    async with asyncio.timeout(SELF_TEST_TIMEOUT):
                        await reaction.get()
            finally:
                session.stop(request)
            if request.failure.value and reaction.value is None:
                raise NoAnswer("it hung up at a trial request: its log may name an unknown field")
            if reaction.value is None:
                raise NoAnswer("it has not reacted to a trial request")

    def _engine_info(self, session: WorkerSession, model: ModelInfo) -> EngineInfo:
        arguments, role = session.handshake.start_args, session.handshake.role
        # LightLLM's own master insists on equal context lengths too.
        pairing = (session.protocol.name, arguments.pd_trans_mode, arguments.max_req_total_len)
        return EngineInfo(
            Engine.LIGHTLLM,
            role,
            model=model.name,
            version=session.protocol.name,
            pairing="/".join(str(part) for part in pairing if part),
            kv_traits=known(
                weights=arguments.model_dir.rstrip("/"),
                dtype=explicit_dtype(arguments.data_type),
                cache_dtype=arguments.llm_kv_type,
            ),
            bootstrap_port=self._agent_port if role is Role.PREFILL else None,
            tokenizer=arguments.model_dir,
            max_model_len=model.max_len,
            cache_tokens=arguments.max_total_token_num,
        )
