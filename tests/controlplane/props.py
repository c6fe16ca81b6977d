"""Stand-ins for what surrounds the registry: workers' health routes, links, and followers."""

import asyncio
import json
from urllib.parse import urlsplit

from controlplane.workers import Role, Worker
from tests.harness import eventually, free_port


class Listener:
    """A TCP server on a fixed port, which can die and come back."""

    def __init__(self, host="127.0.0.1"):
        self.host, self.port = host, free_port()
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.port}"
        self.connections = 0
        self._writers = set()

    async def start(self):
        self._server = await asyncio.start_server(self._accept, self.host, self.port)
        return self

    def kill(self):
        self._server.close()
        self.hang_up()

    def hang_up(self):
        for writer in list(self._writers):
            writer.transport.abort()

    async def _accept(self, reader, writer):
        self.connections += 1
        self._writers.add(writer)
        try:
            await self.converse(reader, writer)
        except (ConnectionError, asyncio.IncompleteReadError, asyncio.CancelledError):
            pass
        finally:
            self._writers.discard(writer)
            writer.close()


class Engine(Listener):
    """Answers /health with `reply`, or never if that is None. It has no other route."""

    WELL = b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n"
    UNWELL = b"HTTP/1.1 503 Unavailable\r\ncontent-length: 0\r\n\r\n"
    NOT_FOUND = b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n"

    reply = WELL
    probes = 0

    async def converse(self, reader, writer):
        while True:
            request = await reader.readuntil(b"\r\n\r\n")
            if request.startswith(b"GET /health "):
                self.probes += 1
                self.last_probe = request
                writer.write(self.reply or b"")
            else:
                writer.write(self.NOT_FOUND)

    async def probed(self, times):
        target = self.probes + times
        await eventually(lambda: self.probes >= target)

    def worker(self, worker_id, **fields):
        return Worker(id=worker_id, url=self.url, role=Role.PREFILL, **fields)


class Link(Listener):
    """Relays to `url`. While it is down it passes nothing on, and closes nothing."""

    def __init__(self, url):
        super().__init__()
        self._target = urlsplit(url)
        self.up = asyncio.Event()
        self.up.set()

    async def converse(self, reader, writer):
        far = await asyncio.open_connection(self._target.hostname, self._target.port)
        await asyncio.gather(self._copy(reader, far[1]), self._copy(far[0], writer))

    async def _copy(self, reader, writer):
        try:
            while data := await reader.read(65536):
                await self.up.wait()
                writer.write(data)
        finally:
            writer.close()


class Follower:
    """Knows only what updates have told it, as a proxy does."""

    def __init__(self):
        self.workers, self.replicas, self.departures = {}, set(), []

    def __call__(self, update):
        for worker_id, departure in update.departures.items():
            self.workers.pop(worker_id, None)
            self.departures.append((worker_id, departure))
        self.workers |= {worker.id: worker for worker in update.workers}
        if update.replicas is not None:
            self.replicas = {replica.id for replica in update.replicas}

    async def sees(self, *worker_ids):
        def check():
            assert set(self.workers) == set(worker_ids)
            return True

        await eventually(check)


def stock_record(url, role="CONTEXT", **fields) -> bytes:
    """What `trtllm-serve --metadata_server_config_file` writes."""
    record = {"model": "Llama", "version": "1.2.0", "timestamp": "2026-03-01T10:15:30.123456"}
    return json.dumps(record | {"server_role": role, "url": url} | fields).encode()


def cluster_record(host, port, role=0) -> bytes:
    """What a worker with a `disagg_cluster` section writes."""
    return json.dumps({"worker_id": "any", "host": host, "port": port, "role": role}).encode()
