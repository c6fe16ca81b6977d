"""The driver for docker compose. An instance is one container of the pool's service.

`docker compose up --scale` alone would not do. Downwards it picks the container itself, and upwards
it also starts any that an operator has stopped. So Compose is asked only to create containers, and
each is then started, stopped and removed by its id.

A worker is on the container whose name or address it advertises. Those names mean nothing outside
the project's network, so its agent is called at the container's address.
"""

import asyncio
import time
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import Any

import msgspec

from controlplane.net.serving import http_url
from controlplane.net.urls import host_and_port
from controlplane.workers import Worker
from muster.autoscale.drivers import programs
from muster.autoscale.drivers.driver import Driver, DriverError, Survey
from muster.autoscale.ledger import Instance
from muster.autoscale.pools import Pool

QUERY_TIMEOUT = 60.0  # Docker answers in well under a second, unless its host is swamped.
LISTING_KEPT = 5.0  # Each listing costs two processes. A change that we know of renews it sooner.
CRASH_LOOP = 3  # Restarts before a first worker. One or two may be a race with a dependency.
ETCD_PORT = 2379

_LABEL = "com.docker.compose"
_FORMAT = (
    '{"id": {{json .Id}}, "name": {{json .Name}}, "hostname": {{json .Config.Hostname}},'
    ' "status": {{json .State.Status}}, "started": {{json .State.StartedAt}},'
    ' "restarts": {{.RestartCount}}, "labels": {{json .Config.Labels}},'
    ' "networks": {{json .NetworkSettings.Networks}}}'
)


class Container(msgspec.Struct, frozen=True):
    id: str
    name: str
    hostname: str
    status: str
    started: datetime
    restarts: int
    labels: dict[str, str]
    networks: dict[str, dict[str, Any]]

    @property
    def instance(self) -> str:
        """Its short id. Compose hands the name of a removed container to the next."""
        return self.id[:12]

    @property
    def service(self) -> str:
        return self.labels[f"{_LABEL}.service"]

    @property
    def addresses(self) -> list[str]:
        return [network["IPAddress"] for network in self.networks.values() if network["IPAddress"]]

    def is_at(self, host: str) -> bool:
        return host in (self.instance, self.hostname, self.name.lstrip("/"), *self.addresses)


class _Project(msgspec.Struct, frozen=True):
    name: str
    services: dict[str, dict[str, Any]] = {}


class ComposeDriver(Driver):
    def __init__(self, options: Sequence[str], services: Mapping[str, str], timeout: float) -> None:
        """`options` select the project. `services` has those that are not named for their role."""
        self._compose = ("docker", "compose", *options)
        self._services = services
        self._timeout = timeout
        self._project = _Project("")
        self._containers: list[Container] = []
        self._listed_at = 0.0
        self._listed_for: set[str] | None = None  # The workers that there were then.
        # A removal between counting and creating would have Compose create one too many.
        self._lock = asyncio.Lock()

    async def open(self) -> None:
        config = await programs.run([*self._compose, "config", "--format=json"], QUERY_TIMEOUT)
        self._project = msgspec.json.decode(config, type=_Project)
        for role in self._services:
            if objection := self.objection(Pool("", role)):
                raise DriverError(objection)

    async def etcd_urls(self) -> list[str]:
        """Of the project's own etcd, if it has one. Its port is not published."""
        services = {name for name in self._project.services if name.partition("-")[0] == "etcd"}
        members = [c for c in await self._list() if c.service in services and c.addresses]
        if services and not members:
            raise DriverError(
                f"no etcd of the project {self._project.name} is running on its network. "
                "Start the project, or give --etcd"
            )
        return [http_url(member.addresses[0], ETCD_PORT) for member in members]

    def objection(self, pool: Pool) -> str | None:
        name = self._service(pool)
        service = self._project.services.get(name)
        if service is None:
            return f"the project {self._project.name} has no service {name!r} (--compose-service)"
        if fixed := {"network_mode", "container_name", "hostname"} & service.keys():
            return (
                f"the service {name} sets {min(fixed)}, so its containers cannot be told apart. "
                "Use --start-command and --stop-command"
            )
        return None

    async def survey(
        self, pool: Pool, workers: Collection[Worker], known: Mapping[str, Instance]
    ) -> Survey:
        async with self._lock:
            ids = {worker.id for worker in workers}
            if ids != self._listed_for or time.monotonic() - self._listed_at > LISTING_KEPT:
                self._containers = await self._list()
                self._listed_for, self._listed_at = ids, time.monotonic()
        containers = {c.instance: c for c in self._containers if c.service == self._service(pool)}
        instance_of, agent_urls = {}, {}
        for worker in workers:
            if container := next((c for c in containers.values() if c.is_at(worker.host)), None):
                instance_of[worker.id] = container.instance
                if worker.agent_url and container.addresses:
                    host, port = host_and_port(worker.agent_url)
                    if container.is_at(host):
                        agent_urls[worker.id] = http_url(container.addresses[0], port)
        placed = {*known, *instance_of.values()}
        arriving = [
            container.started.timestamp()
            for name, container in containers.items()
            if name not in placed and container.status == "running" and not container.restarts
        ]
        dead = {name: why for name in known if (why := _death(containers.get(name), known[name]))}
        return Survey(instance_of, dead, arriving, agent_urls)

    async def reserve(self, pool: Pool, count: int, known: Collection[str]) -> list[str]:
        service = self._service(pool)

        async def look() -> tuple[int, list[str]]:
            """An autoscaler that was killed at this point has left containers to use."""
            own = [c for c in await self._list() if c.service == service]
            unused = (c.instance for c in own if c.status == "created")
            return len(own), [name for name in unused if name not in known]

        async with self._lock:
            self._listed_for = None
            total, spare = await look()
            if len(spare) < count:
                create = ("up", "--no-start", "--no-recreate", "--no-deps", "--no-build")
                scale = f"--scale={service}={total + count - len(spare)}"
                await programs.run([*self._compose, *create, scale, "--", service], self._timeout)
                _, spare = await look()
        if not spare:
            raise DriverError(f"Compose created no container for the service {service}")
        return spare[:count]

    async def start(self, pool: Pool, name: str) -> str:
        await programs.run(["docker", "start", name], self._timeout)
        return ""

    async def stop(self, pool: Pool, instance: Instance) -> None:
        # Looking it up first keeps a wrong name in the store from stopping anything else.
        wanted = (instance.name, self._service(pool))
        async with self._lock:
            found = [c.id for c in await self._list() if (c.instance, c.service) == wanted]
        if found:
            await programs.run(["docker", "stop", *found], self._timeout)
            async with self._lock:
                self._listed_for = None
                await programs.run(["docker", "rm", *found], self._timeout)

    def _service(self, pool: Pool) -> str:
        return self._services.get(pool.role, pool.role)

    async def _list(self) -> list[Container]:
        labels = (f"project={self._project.name}", "oneoff=False")
        filters = [f"--filter=label={_LABEL}.{label}" for label in labels]
        ids = await programs.run(["docker", "ps", "--all", "--quiet", *filters], QUERY_TIMEOUT)
        if not ids.split():
            return []
        inspect = ["docker", "container", "inspect", f"--format={_FORMAT}", *ids.split()]
        return msgspec.json.Decoder(Container).decode_lines(
            await programs.run(inspect, QUERY_TIMEOUT)
        )


def _death(container: Container | None, instance: Instance) -> str | None:
    if container is None:
        return "its container has been removed"
    if container.status in ("exited", "dead"):
        return "its container has exited"
    if container.restarts >= CRASH_LOOP and not instance.worker_id:
        return f"its container has restarted {container.restarts} times"
    return None
