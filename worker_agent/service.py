"""An agent process: its parts put together, and taken apart in order."""

import asyncio
import logging

from starlette.applications import Starlette

from controlplane.net import serving
from controlplane.registry.cluster_view import ReplicaTracker
from controlplane.store import StoreSettings, connect
from controlplane.tasks import Coro, alongside, race
from worker_agent.admin import Admin, AgentMetrics
from worker_agent.agent import Agent
from worker_agent.engine import EngineLink, HttpEngine
from worker_agent.settings import AgentSettings
from worker_agent.supervisor import Supervisor

log = logging.getLogger(__name__)

REPEAT_SIGNAL_DELAY = 1.0  # A wrapper that forwards signals makes one Ctrl-C arrive twice.


async def run_agent(settings: AgentSettings, store_settings: StoreSettings) -> None:
    """Run until SIGTERM or SIGINT. Then drain, deregister and stop the engine, in that order."""
    signalled = serving.shutdown_requested()
    secret = settings.cluster_secret
    serving.require_secret(settings.host, secret)
    sock = serving.bind(settings.host, settings.port)
    host = serving.advertised_host(settings.host, settings.advertise_host)
    url = serving.http_url(host, sock.getsockname()[1])
    log.info("Listening on %s", url)

    async with (
        connect(store_settings) as store,
        serving.control_client(settings.worker_api_key) as client,
    ):
        tracker = ReplicaTracker(store, secret)
        link: EngineLink = HttpEngine(
            client,
            settings.url,
            settings.engine,
            settings.worker_api_key,
            tracker.open,
            tracker.witnesses,
            settings.hints,
        )
        background: list[Coro] = [tracker.run()]
        if settings.bridge:
            # Imported here, since other engines' agents need neither Jinja nor websockets.
            from worker_agent.lightllm.bridge import Bridge

            link = bridge = Bridge(settings, settings.bridge, url, store, client, link)
            background.append(bridge.run())
        supervisor = Supervisor(settings.command, link) if settings.command else None
        agent = Agent(settings, url, store, supervisor or link, client, tracker.open)
        routes = [*Admin(agent, AgentMetrics(agent, supervisor)).routes, *link.routes]
        background.append(serving.serve(Starlette(routes=routes), sock, secret=secret))
        if supervisor:
            background.append(supervisor.run())
        async with alongside(*background), alongside(agent.run()):
            await signalled.wait()
            await race(agent.prepare_to_leave(), _signalled_again(signalled))


async def _signalled_again(signalled: asyncio.Event) -> None:
    await asyncio.sleep(REPEAT_SIGNAL_DELAY)
    signalled.clear()
    await signalled.wait()
    log.warning("Signalled again: leaving without the rest of the drain")
