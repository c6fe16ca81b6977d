"""The updates in which the membership view reports each change."""

from enum import StrEnum
from typing import NamedTuple

import msgspec

from controlplane.workers import Replica, Worker


class Departure(StrEnum):
    LEFT = "left"  # On purpose. What it is working on may still finish.
    EVICTED = "evicted"  # Found dead. What it was working on must move.
    REPLACED = "replaced"  # Another record now stands for its address.
    VANISHED = "vanished"  # Its key went, and then it stopped answering or its grace ran out.


class ServedName(NamedTuple):
    """One of a model's names, or an adapter of the model that has that name."""

    model: str
    adapter: str = ""

    def __str__(self) -> str:
        return f"{self.model}:{self.adapter}" if self.adapter else self.model


def names_of(worker: Worker) -> list[ServedName]:
    names = [ServedName(name) for name in (worker.model, *worker.aliases) if name]
    return names + [ServedName(worker.model, adapter) for adapter in worker.adapters]


class Update(msgspec.Struct, frozen=True, kw_only=True):
    """One step of the membership view. Apply the departures first."""

    revision: int  # Of the store; 0 where there is none.
    departures: dict[str, Departure] = {}  # By worker id.
    workers: tuple[Worker, ...] = ()  # New ones, and those whose record changed.
    replicas: tuple[Replica, ...] | None = None  # All of them, or None if they are unchanged.
    remembered: tuple[ServedName, ...] = ()  # Names that the store has begun to keep.
    forgotten: tuple[ServedName, ...] = ()  # Names that someone has deleted from it on purpose.
