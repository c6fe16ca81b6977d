"""Running the workers of one process."""

import asyncio
import logging
import os
import resource
import signal
from contextlib import suppress
from importlib import import_module

from devengine.contracts.contract import EngineApi
from devengine.core.model import Model
from devengine.core.worker import Worker
from devengine.server import listen
from devengine.settings import Settings

logger = logging.getLogger(__name__)

# OpenBLAS's threads spin while they wait for each other, which is ruinous when cores are shared.
# So a worker takes at most half of them, and no more than a small model can use.
MAX_BLAS_THREADS = 4

# By name, so that a worker imports only the engine that it plays.
CONTRACTS = {
    "trtllm": "devengine.contracts.trtllm:TensorRtLlm",
    "sglang": "devengine.contracts.sglang:SgLang",
    "vllm": "devengine.contracts.vllm:Vllm",
    "lightllm": "devengine.contracts.lightllm:LightLlm",
    "openai": "devengine.contracts.openai:OpenAI",
}


def contract_for(engine: str) -> type[EngineApi]:
    module, _, name = CONTRACTS[engine].partition(":")
    contract: type[EngineApi] = getattr(import_module(module), name)
    return contract


def load_model(name: str | None) -> Model:
    if name is None:
        from devengine.simulated import SimulatedModel

        return SimulatedModel()
    # NumPy reads this when it is imported.
    threads = max(1, min(MAX_BLAS_THREADS, (os.cpu_count() or 1) // 2))
    os.environ.setdefault("OPENBLAS_NUM_THREADS", str(threads))
    from devengine.llama import Llama

    return Llama(name)


async def serve(settings: Settings, model: Model) -> None:
    """Serve until SIGTERM or SIGINT. Open requests are dropped, as real engines drop them."""
    _allow_many_sockets()
    stopped = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)

    contract = contract_for(settings.engine)
    faces = [contract(Worker(settings, model, index)) for index in range(settings.workers)]
    # All the fixed ports are taken before anything asks for a free one, which might be among them.
    servers = [await listen(face.handle, settings.host, face.worker.port) for face in faces]
    for face, server in zip(faces, servers, strict=True):
        await face.start()
        await server.start_serving()
    logger.info(
        "Serving %s as %d %s %s worker(s) from port %d of %s",
        settings.served_model_name,
        settings.workers,
        settings.engine,
        settings.role,
        settings.port,
        settings.host,
    )
    await stopped.wait()


def _allow_many_sockets() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS reports a limit that it does not grant.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
