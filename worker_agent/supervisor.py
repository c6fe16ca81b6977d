"""Running an engine's command: again when it exits, and never beyond the agent's own life.

Each run has a process group of its own, led by a small shell that kills the group if the agent
dies. An engine that exits is started again after a pause. One that has served and then stays unwell
for `STUCK_TIMEOUT` is stopped, and so started again too.
"""

import asyncio
import logging
import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from starlette.routing import BaseRoute

from controlplane.backoff import Backoff
from controlplane.tasks import alongside, race
from worker_agent.engine import EngineLink, ReadyEngine

log = logging.getLogger(__name__)

RESTART_PAUSES = (0.5, 30.0)  # A crash is mended at once; a command that cannot work does not spin.
STOP_TIMEOUT = 30.0  # From SIGTERM to SIGKILL. The worker is drained by then.
STUCK_TIMEOUT = 120.0  # For an engine that once served to be well again. A reload costs minutes.
ORPHAN_TIMEOUT = 5  # From SIGTERM to SIGKILL once the agent is gone. A new one needs the GPU.

# Leads the engine's process group and reads a pipe, which closes however the agent dies. Linux's
# parent-death signal would reach only the engine's first process, and the others hold the GPU.
_WATCHDOG = (
    f"trap '' HUP INT TERM; echo; read _; kill -s TERM 0; sleep {ORPHAN_TIMEOUT}; kill -s KILL 0"
)


class CannotStart(Exception):
    """The engine's command could not be run at all."""


class _Run:
    """One run of the command, with all its descendants."""

    def __init__(self, command: Sequence[str]) -> None:
        self.has_served = False
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        assert self._watchdog.stdout is not None
        self._watchdog.stdout.readline()  # Its traps are set.
        # The agent's own settings hold secrets, and would configure a `muster devengine` too.
        environment = {k: v for k, v in os.environ.items() if not k.startswith("MUSTER_")}
        try:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, env=environment, process_group=self._watchdog.pid
            )
        except OSError as error:
            self._kill_group()
            raise CannotStart(f"cannot run {command[0]!r}: {error.strerror}") from error
        log.info("Started %s as process %d", command[0], process.pid)  # Arguments may hold keys.
        self._status = asyncio.get_running_loop().run_in_executor(None, process.wait)

    @property
    def running(self) -> bool:
        return not self._status.done()

    async def exit(self) -> str:
        status = await asyncio.shield(self._status)
        if status < 0:
            return f"its process was ended by signal {-status}"
        return f"its process exited with status {status}"

    async def stop(self) -> None:
        try:
            self._signal_group(signal.SIGTERM)
            await asyncio.wait([self._status], timeout=STOP_TIMEOUT)
        finally:
            self._kill_group()
        await self.exit()

    def _kill_group(self) -> None:
        self._signal_group(signal.SIGKILL)
        with self._watchdog:  # Closes its pipes and reaps it.
            pass

    def _signal_group(self, number: signal.Signals) -> None:
        if self._watchdog.returncode is None:  # Until it is reaped, its id cannot be reused.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._watchdog.pid, number)


class Supervisor:
    """An `EngineLink` that also owns the engine's process, for as long as `run` does."""

    def __init__(self, command: Sequence[str], link: EngineLink) -> None:
        self.restarts = 0
        self._command = command
        self._link = link
        self._run: _Run | None = None
        self._started = asyncio.Event()

    @property
    def routes(self) -> Sequence[BaseRoute]:
        return self._link.routes

    async def run(self) -> NoReturn:
        backoff = Backoff(*RESTART_PAUSES)
        while True:
            self._run = _Run(self._command)
            self._started.set()
            try:
                how = await self._run.exit()
            finally:
                self._started.clear()
                await self._run.stop()
            pause = backoff.next_delay()
            log.warning("Starting the engine again in %.1f s: %s", pause, how)
            await asyncio.sleep(pause)
            self.restarts += 1

    async def up(self) -> ReadyEngine:
        while True:
            await self._started.wait()
            run = self._run
            assert run is not None
            async with alongside(_stop_if_stuck(run)):
                ready = await self._link.up()
            if run.running:  # Otherwise the answer may have come from the process before.
                run.has_served = True
                return ready
            await asyncio.sleep(0)  # Let `run` see the exit too.

    async def down(self, ready: ReadyEngine, worker_id: str) -> str:
        assert self._run is not None
        return await race(self._run.exit(), self._link.down(ready, worker_id))


async def _stop_if_stuck(run: _Run) -> None:
    if run.has_served:
        await asyncio.sleep(STUCK_TIMEOUT)
        if run.running:
            log.error("Stopping the engine: it has been unwell for %g s", STUCK_TIMEOUT)
            await run.stop()
