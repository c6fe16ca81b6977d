"""The updates in which the membership view reports each change."""

from enum import StrEnum

import msgspec

from controlplane.workers import Replica, Worker


class Departure(StrEnum):
    LEFT = "left"  # On purpose. What it is working on may still finish.
    EVICTED = "evicted"  # Found dead. What it was working on must move.
    REPLACED = "replaced"  # Another record now stands for its address.
    VANISHED = "vanished"  # Its key went, and then it stopped answering or its grace ran out.


class Update(msgspec.Struct, frozen=True, kw_only=True):
    """One step of the membership view. Apply the departures first."""

    revision: int  # Of the store; 0 where there is none.
    departures: dict[str, Departure] = {}  # By worker id.
    workers: tuple[Worker, ...] = ()  # New ones, and those whose record changed.
    replicas: tuple[Replica, ...] | None = None  # All of them, or None if they are unchanged.
