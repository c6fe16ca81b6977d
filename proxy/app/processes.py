"""Several replicas on one port, each a process, to use more cores."""

import asyncio
import logging
import multiprocessing
import signal
import time
from dataclasses import replace
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

import uvloop

from controlplane.net.serving import ListenError, shutdown_requested
from controlplane.store import BuiltinSettings
from proxy.app import replica
from proxy.app.listeners import admin_url
from proxy.app.settings import ProxySettings
from proxy.app.static import WorkersMissing
from proxy.http import sockets

log = logging.getLogger(__name__)

START_ERRORS = (ListenError, WorkersMissing)  # Each says what the user has to change.
RESTART_SECONDS = 1.0  # A replica that cannot stay up must not take a core for trying.
_CANNOT_START = 2  # An exit status: starting again would not help.
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def run_one(settings: ProxySettings) -> None:
    async def main() -> None:
        stop = shutdown_requested()
        if parent := multiprocessing.parent_process():
            _when_readable(parent.sentinel, stop)  # The parent has died.
        await replica.run(settings, stop)

    uvloop.run(main())


def run_many(settings: ProxySettings, count: int) -> None:
    """Keep `count` replicas running until a signal stops them all."""
    with (
        sockets.reserve(settings.host, settings.port, shared=True) as public,
        sockets.reserve(settings.admin_host, settings.admin_port, shared=False) as admin,
    ):
        first = replace(
            settings,
            port=public.getsockname()[1],
            admin_port=admin.getsockname()[1],
            reuse_port=True,
        )
        _Supervisor([first, *_others(first, count - 1, bool(settings.admin_port))]).run()


def _others(first: ProxySettings, count: int, fixed_ports: bool) -> list[ProxySettings]:
    """Where there is no other store, they use the one in the first replica."""
    store = first.store or BuiltinSettings(admin_url(first, first.admin_port), first.cluster_secret)
    ports = [first.admin_port + 1 + i if fixed_ports else 0 for i in range(count)]
    return [replace(first, store=store, admin_port=port) for port in ports]


class _Supervisor:
    def __init__(self, replicas: list[ProxySettings]) -> None:
        self._replicas = replicas
        self._running: dict[BaseProcess, ProxySettings] = {}
        self._stopping = False

    def run(self) -> None:
        for number in _STOP_SIGNALS:
            signal.signal(number, self._stop)
        for settings in self._replicas:
            self._start(settings)
        try:
            while self._running:
                wait([process.sentinel for process in self._running])
                for process in [p for p in self._running if not p.is_alive()]:
                    self._replace(process)
        finally:
            self._stop()

    def _start(self, settings: ProxySettings) -> None:
        # Forking keeps the logging set-up, and is safe: this process has no threads.
        process = multiprocessing.get_context("fork").Process(target=_child, args=(settings,))
        process.start()
        self._running[process] = settings
        if self._stopping:
            process.terminate()

    def _replace(self, process: BaseProcess) -> None:
        settings = self._running.pop(process)
        if process.exitcode == _CANNOT_START:
            raise ListenError("a replica could not start, for the reason above")
        if not self._stopping:
            log.warning("A replica exited with status %s; starting another", process.exitcode)
            time.sleep(RESTART_SECONDS)
            self._start(settings)

    def _stop(self, *_: object) -> None:
        self._stopping = True
        for process in list(self._running):
            process.terminate()


def _child(settings: ProxySettings) -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    try:
        run_one(settings)
    except START_ERRORS as error:
        log.error("%s", error)
        raise SystemExit(_CANNOT_START) from None


def _when_readable(descriptor: int, event: asyncio.Event) -> None:
    loop = asyncio.get_running_loop()

    def readable() -> None:
        loop.remove_reader(descriptor)
        event.set()

    loop.add_reader(descriptor, readable)
