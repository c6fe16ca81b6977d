"""The workers of one role, and the Dynamo `SelectionService` that chooses among them.

That class is the core of `dynamo.select_service` and of Dynamo's frontend: its index of KV events,
its queue, its cost function and its replica sync. Calling it in this process spares Dynamo an HTTP
hop for each decision, which its frontend does not have either.
"""

import os
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import msgspec

from benchmarks.dynamo.plan import Limits, Member, PoolPlan


class QueueFull(Exception):
    pass


@dataclass(frozen=True)
class Booking:
    id: str
    member: Member
    predicted_hits: int  # In tokens.


class Pool:
    def __init__(self, plan: PoolPlan, limits: Limits, service_class: Callable[..., Any]):
        self.members, self.limits = plan.members, limits
        os.environ.update(plan.variables)
        self.service = service_class(
            indexer_threads=1, replica_sync_port=plan.sync_port, replica_sync_peers=plan.sync_peers
        )
        for name in plan.variables:  # The next pool has settings of its own.
            del os.environ[name]
        self.counts_output = plan.variables.get("DYN_ROUTER_TRACK_OUTPUT_BLOCKS") == "true"

    async def register(self):
        for number, member in enumerate(self.members):
            worker = {"worker_id": number, "endpoint": member.url}
            worker |= {"kv_events_endpoint": member.events, **msgspec.structs.asdict(self.limits)}
            record = await self.service.upsert_worker(worker)
            if record["lifecycle"] != "schedulable":
                raise RuntimeError(f"Dynamo will not use this worker: {record}")

    @asynccontextmanager
    async def book(self, tokens: list[int]) -> AsyncIterator[Booking]:
        """Waits in Dynamo's queue, if it has one. The worker's load is released on leaving."""
        name = uuid.uuid4().hex  # Replicas share their bookings' names.
        try:
            choice = await self.service.select_and_reserve(
                {"selection_id": name, "token_ids": tokens}
            )
        except Exception as error:
            if getattr(error, "status_code", None) == 429:
                raise QueueFull(str(error)) from error
            raise
        try:
            yield Booking(name, self.members[choice["worker_id"]], choice["overlap"]["gpu"])
        finally:
            await self.service.free_reservation(name)

    async def cached_on(self, member: Member, tokens: list[int]) -> int:
        """Tokens that Dynamo believes `member` to hold. Nothing is booked."""
        only = [self.members.index(member)]
        question = {"token_ids": tokens, "allowed_worker_ids": only, "advisory": True}
        return (await self.service.select(question))["overlap"]["gpu"]

    @property
    def active_requests(self) -> int:
        """Those of all replicas, as far as this one has heard."""
        groups = self.service.loads()
        return sum(load["active_requests"] for group in groups for load in group["loads"])
