"""What the autoscaler needs of a driver."""

import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from controlplane.workers import INSTANCE_LABEL, Worker
from muster.autoscale.ledger import Instance
from muster.autoscale.pools import Pool

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}")  # It goes into keys and commands.


class DriverError(Exception):
    """The message says what went wrong, for an operator."""


@dataclass(frozen=True)
class Survey:
    """What a driver can tell of its instances."""

    instance_of: Mapping[str, str]  # By worker's id. No other worker is ever stopped.
    dead: Mapping[str, str] = field(default_factory=dict)  # Why it will never serve, by instance.
    arriving: Collection[float] = ()  # When someone else started each that has no worker yet.
    agent_urls: Mapping[str, str] = field(default_factory=dict)  # Where we need another address.

    def reachable(self, worker: Worker) -> Worker:
        return replace(worker, agent_url=self.agent_urls.get(worker.id, worker.agent_url))


class Driver(ABC):
    """Its methods raise `DriverError`. By default, it names instances and knows them by label."""

    def objection(self, pool: Pool) -> str | None:
        """Why it cannot scale this pool, if it cannot."""
        return None

    async def survey(
        self, pool: Pool, workers: Collection[Worker], known: Mapping[str, Instance]
    ) -> Survey:
        """`workers` are the whole cluster's, and `known` are the instances in the ledger."""
        labels = {worker.id: worker.labels.get(INSTANCE_LABEL, "") for worker in workers}
        return Survey({id_: name for id_, name in labels.items() if _NAME.fullmatch(name)})

    async def reserve(self, pool: Pool, count: int, known: Collection[str]) -> list[str]:
        """Names for new instances. Nothing may run yet, for they have still to be recorded."""
        return [f"muster-{pool.role}-{secrets.token_hex(4)}" for _ in range(count)]

    @abstractmethod
    async def start(self, pool: Pool, name: str) -> str:
        """Need not wait for the worker. Returns the address that it will have, or nothing."""

    @abstractmethod
    async def stop(self, pool: Pool, instance: Instance) -> None:
        """It is no error if the instance has stopped already, or was never started."""


class NoDriver(Driver):
    """For a dry run that was given none. It takes every worker for one that could be stopped."""

    async def survey(
        self, pool: Pool, workers: Collection[Worker], known: Mapping[str, Instance]
    ) -> Survey:
        return Survey({worker.id: worker.id for worker in workers})

    async def start(self, pool: Pool, name: str) -> str:
        raise DriverError("no driver was given")

    async def stop(self, pool: Pool, instance: Instance) -> None:
        raise DriverError("no driver was given")
