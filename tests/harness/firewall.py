"""A firewall around one Muster process, which needs no privileges and touches no other process.

The process is run through this module, which sits between its event loop and the network. So it
covers probes, feeds and HTTP calls, but not etcd's client or ZeroMQ, which have their own threads.
"""

import asyncio
import errno
import json
import os
import sys
from pathlib import Path

import uvloop

from tests.harness.handles import Service

_POLL_SECONDS = 0.02


class Firewall:
    """Restarts `service` behind a firewall that is open. It stays there through later restarts."""

    def __init__(self, service: Service):
        process = service.process
        self._rules = process.log_path.with_suffix(".firewall")
        self.open()
        process.terminate()
        process.command[2:3] = [__name__, str(self._rules)]  # In place of `muster`, after `-m`.
        process.start()
        service.wait_healthy()

    def reject(self, *services: Service):
        """Refuse new connections to these and to no others, and reset those that are open."""
        self._set({service.port: "reject" for service in services})

    def drop(self, *services: Service):
        """Let nothing through from these, and say nothing. All others can be reached."""
        self._set({service.port: "drop" for service in services})

    def open(self):
        self._set({})

    def _set(self, rules: dict[int, str]):
        draft = self._rules.with_suffix(".draft")
        draft.write_text(json.dumps(rules))
        draft.replace(self._rules)


class _Filter:
    """The part that runs inside the process."""

    def __init__(self, path: Path):
        self._path = path
        self._rules: dict[str, str] = {}
        self._transports: dict[asyncio.Transport, str] = {}  # With the port that each goes to.
        self._stalled: set[asyncio.Transport] = set()
        self._enforcing = None

    def install(self):
        connect = uvloop.Loop.create_connection

        async def create_connection(loop, factory, host=None, port=None, **options):
            if self._enforcing is None:
                self._rules = json.loads(self._path.read_text())
                self._enforcing = loop.create_task(self._enforce())
            while self._rules.get(str(port)) == "drop":  # noqa: ASYNC110
                await asyncio.sleep(_POLL_SECONDS)
            if self._rules.get(str(port)) == "reject":
                raise ConnectionRefusedError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))
            transport, protocol = await connect(loop, factory, host, port, **options)
            self._transports[transport] = str(port)
            return transport, protocol

        uvloop.Loop.create_connection = create_connection

    async def _enforce(self):
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            self._rules = json.loads(self._path.read_text())
            for transport, port in list(self._transports.items()):
                rule = self._rules.get(port)
                if rule == "reject" or transport.is_closing():
                    transport.abort()
                    del self._transports[transport]
                    self._stalled.discard(transport)
                elif rule == "drop":
                    transport.pause_reading()
                    self._stalled.add(transport)
                elif transport in self._stalled:
                    transport.resume_reading()
                    self._stalled.remove(transport)


if __name__ == "__main__":
    from muster.cli import main

    _Filter(Path(sys.argv.pop(1))).install()
    main()
