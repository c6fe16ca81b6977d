"""Runs the planner in the leader: samples the proxies, steps each model, and serves the plan.

Each model's memory is kept in the store, so that the next leader goes on from it. That leader's
first sample is only a baseline, and until the second it repeats the advice that it found.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from math import inf
from typing import NoReturn, TypeVar
from urllib.parse import quote, unquote

import httpx
import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from controlplane.feeds.demand import DEMAND_PATH, Demand
from controlplane.monitor.election import Election
from controlplane.net.serving import control_client
from controlplane.overview.reports import Responses, ask_all
from controlplane.planning.plan import Plan
from controlplane.planning.planner import Memory, step
from controlplane.planning.sampler import Sampler
from controlplane.planning.tuning import SAMPLE_SECONDS
from controlplane.registry import names, records
from controlplane.registry.membership import Membership
from controlplane.registry.records import Autoscaler, Malformed, Starting
from controlplane.registry.view import ServedName
from controlplane.store import Entry, Put, StoreError, keys

T = TypeVar("T")

log = logging.getLogger(__name__)

# Every member of the cluster is told of a write. So unless the advice changes, writes are rare.
SAVE_SECONDS = 30.0
MIN_PAUSE = 1.0  # After a slow sample, so that the next is not over a mere instant.


class Planning:
    def __init__(self, membership: Membership, election: Election, secret: str | None) -> None:
        self._membership = membership
        self._roster = membership.roster
        self._election = election
        self._secret = secret
        self._sampler = Sampler()
        self._memories: dict[str, Memory] = {}  # By model.
        self._saved: dict[str, tuple[float, dict[str, int]]] = {}  # When, and with what advice.
        self._is_running = False

    async def run(self) -> NoReturn:
        """For as long as this monitor leads."""
        # A wipe also ends the term, and the next may begin before the keys are written back.
        stored = _decoded(self._roster.store_copy.with_lost(), keys.PLANS, Memory)
        self._memories = {unquote(name): memory for name, memory in stored.items()}
        for memory in self._memories.values():
            memory.is_blind = True
        self._is_running, sampled_at = True, time.monotonic()
        try:
            async with control_client(self._secret) as client:
                while True:
                    now = time.monotonic()
                    await self._sample(client, now - sampled_at)
                    self._step()
                    sampled_at = now
                    with suppress(StoreError):  # The next step tries again.
                        await self._save(now)
                    await asyncio.sleep(max(now + SAMPLE_SECONDS - time.monotonic(), MIN_PAUSE))
        finally:
            self._is_running = False
            self._sampler, self._memories, self._saved = Sampler(), {}, {}

    def plan(self) -> Plan | None:
        """None unless this monitor leads."""
        if not self._is_running:
            return None
        pools, plan = self._sampler.pools(self._roster.workers.values()), Plan()
        waiting = Counter(self._stored(keys.STARTING, Starting))
        ordered = {(each.model, each.role): each.starting for each in self._autoscalers()}
        for model in sorted(pools.keys() | self._memories.keys()):
            memory, serving = self._memories.get(model) or Memory(), pools.get(model, {})
            for role in sorted(serving.keys() | memory.pools.keys()):
                # An agent may not know its model yet. One that was ordered is in both counts.
                told = sum(waiting[Starting(model=name, role=role)] for name in {model, ""})
                starting = max(told, ordered.get((model, role), 0))
                advice = memory.advice(role, len(serving.get(role, ())), starting)
                plan.models.setdefault(model, {})[role] = advice
        return plan

    async def route(self, _: Request) -> Response:
        if (plan := self.plan()) is None:
            return JSONResponse({"error": "this monitor does not lead"}, 503)
        return Response(msgspec.json.encode(plan), media_type="application/json")

    async def _sample(self, client: httpx.AsyncClient, seconds: float) -> None:
        responses = await ask_all(client, self._roster.replicas.values(), DEMAND_PATH, Demand)
        self._sampler.note(responses.given, seconds, self._missing(responses))

    def _missing(self, responses: Responses[Demand]) -> str | None:
        if self._membership.stale_seconds:
            return "the monitor has lost the store"
        for replica_id, failure in responses.failures.items():
            return f"proxy {replica_id} does not tell ({failure})"
        return None if responses.given else "no proxy is registered"

    def _step(self) -> None:
        pools, autoscalers = self._sampler.pools(self._roster.workers.values()), self._autoscalers()
        for model in pools.keys() | self._memories.keys():
            if model not in pools and not self._is_remembered(model):
                del self._memories[model]
                continue
            memory = self._memories.setdefault(model, Memory())
            before = _counts(memory)
            try:
                step(memory, self._sampler.sample(model, pools, autoscalers))
            except Exception:
                # Advice must not end the health checks, here and then in each leader that follows.
                log.exception("Cannot plan for %r, so its plan starts afresh", model)
                self._memories[model] = Memory()
                continue
            for role, pool in memory.pools.items():
                if pool.desired != before.get(role, pool.current):
                    log.info("Advising %d %s for %r: %s", pool.desired, role, model, pool.reason)

    def _is_remembered(self, model: str) -> bool:
        """A model whose workers are all away is planned for until `muster forget`."""
        store_copy, key = self._roster.store_copy, names.key_for(ServedName(model))
        return key in store_copy.entries or key in store_copy.lost

    def _autoscalers(self) -> list[Autoscaler]:
        return self._stored(keys.AUTOSCALERS, Autoscaler)

    def _stored(self, prefix: str, kind: type[T]) -> list[T]:
        return list(_decoded(self._roster.store_copy.entries, prefix, kind).values())

    async def _save(self, now: float) -> None:
        stale = {key for key in self._roster.store_copy.entries if key.startswith(keys.PLANS)}
        self._saved = {name: each for name, each in self._saved.items() if name in self._memories}
        for model, memory in self._memories.items():
            key = keys.PLANS + quote(model, safe="")
            stale.discard(key)
            saved_at, counts = self._saved.get(model, (-inf, {}))
            is_due = now - saved_at >= SAVE_SECONDS or counts != _counts(memory)
            if is_due and memory.has_learned:
                await self._election.commit({key: Put(records.encode(memory))}, {})
                self._saved[model] = now, _counts(memory)
        for key in stale:
            await self._election.commit({key: None}, {})


def _decoded(entries: Mapping[str, Entry], prefix: str, kind: type[T]) -> dict[str, T]:
    """The records under a prefix that can be read, by the rest of their keys."""
    found = {}
    for key, entry in entries.items():
        if key.startswith(prefix):
            with suppress(Malformed):
                found[key.removeprefix(prefix)] = records.decode(entry.value, kind)
    return found


def _counts(memory: Memory) -> dict[str, int]:
    return {role: pool.desired for role, pool in memory.pools.items()}
