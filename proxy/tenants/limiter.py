"""Admits a request within its tenant's limits, makes it wait for them, or refuses it."""

import asyncio
import math
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import NamedTuple

from controlplane.feeds.limits import Reservation
from controlplane.tenancy.policy import TenantPolicy
from proxy.placement import Placer, Refusal
from proxy.prompts import bodies
from proxy.protocol.errors import ApiError, detach
from proxy.request import Sequence
from proxy.routing.requests import UNREAD, Tier
from proxy.tenants.allowance import Allowance, Shortage
from proxy.tenants.directory import Directory
from proxy.tenants.peers import SharedAllowances
from proxy.tenants.usage import Ending, is_further_sample

FLEX_WAIT_SECONDS = 540.0  # The SDKs give up after ten minutes, and the answer takes time too.
MAX_WAITING = 1024  # For each tenant and replica, so that one leaves room for others' flex work.
YIELD_SECONDS = 2.0  # Past its `Retry-After`, for a refused request to come back before flex ones.

_NO_LIMITS = TenantPolicy()


class Standing(NamedTuple):
    """Where a tenant stands with one limit."""

    unit: str  # `tokens` or `requests`.
    limit: int
    remaining: int
    reset_seconds: float


class Grant(NamedTuple):
    tenant: str
    allowance: Allowance
    tokens: int
    time: float


@dataclass
class _FlexQueue:
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)  # First come, first served.
    length: int = 0
    paused_until: float = 0.0


class Limiter:
    def __init__(self, shared: SharedAllowances, directory: Directory, placer: Placer) -> None:
        self._shared = shared
        self._directory = directory
        self._placer = placer
        self._flex: defaultdict[str, _FlexQueue] = defaultdict(_FlexQueue)  # By limited tenant.

    async def admit(self, sequences: list[Sequence]) -> Grant | None:
        """Raises `ApiError`. A grant must be settled. There is none if the limits have gone."""
        tenant, _, tier = sequences[0].routing.share
        prompt = 0
        if self._policy(tenant).tokens_per_minute:
            prompt = await self._prompt_tokens(sequences)
        arrived = time.time()
        if tier is Tier.FLEX:
            outcome = await self._wait_in_line(tenant, sequences, prompt, arrived)
        elif isinstance(outcome := await self._try(tenant, sequences, prompt, arrived), Shortage):
            self._flex[tenant].paused_until = monotonic() + outcome.seconds + YIELD_SECONDS
        if isinstance(outcome, Shortage):
            raise _refusal(self._policy(tenant), outcome)
        return outcome

    def settle(self, grant: Grant, ending: Ending) -> None:
        allowance, now = grant.allowance, monotonic()
        used = ending.prompt_tokens + ending.output_tokens
        allowance.settle(grant.time, used - grant.tokens, now)
        if ending.status == 200:
            allowance.learn(ending.output_tokens / len(ending.sequences), now - grant.time)
        self._shared.announce(grant.tenant)
        self._shared.note_room(grant.tenant)

    def standings(self, tenant: str) -> list[Standing]:
        policy, allowance, now = (
            self._policy(tenant),
            self._shared.by_tenant.get(tenant),
            monotonic(),
        )
        standings = []
        if allowance and (most := policy.tokens_per_minute):
            left = max(0, most - allowance.tokens(now))
            standings.append(Standing("tokens", most, left, max(0.0, allowance.last_lapse - now)))
        if allowance and (most := policy.max_concurrent):
            left = max(0, most - allowance.open_requests)
            reset = 0.0 if left else allowance.seconds_between_ends(most)
            standings.append(Standing("requests", most, left, reset))
        return standings

    def _policy(self, tenant: str) -> TenantPolicy:
        """The present one, since a request may wait through a change."""
        return self._directory.policy.tenants.get(tenant, _NO_LIMITS)

    async def _prompt_tokens(self, sequences: list[Sequence]) -> int:
        """What routing reads here, it does not read again."""
        total = 0
        for earlier, sequence in zip([None, *sequences], sequences, strict=False):
            if earlier and is_further_sample(sequence, earlier):
                continue
            request, routing = sequence.request, sequence.routing
            try:
                await self._placer.read_prompt(request.model, routing, request.account)
            except Refusal as refusal:  # It will meet that again, and be counted.
                detach(refusal)
            unread = routing.prompt is UNREAD or not routing.prompt.tokens
            total += bodies.guess_tokens(routing.fields) if unread else routing.prompt.tokens
        return total

    async def _try(
        self, tenant: str, sequences: list[Sequence], prompt: int, arrived: float
    ) -> Grant | Shortage | None:
        shared, policy = self._shared, self._policy(tenant)
        if (allowance := shared.by_tenant.get(tenant)) is None:
            return None
        tokens = 0
        if most := policy.tokens_per_minute:
            if prompt > most:
                raise _too_large(prompt, most)
            output = allowance.expected_output(sequences[0].routing.max_tokens) * len(sequences)
            tokens = min(max(1, prompt + output), most)
        if not allowance.has_plenty(policy, tokens, shared.replicas, monotonic()):
            wanted = Reservation(arrived, tokens)
            if shortage := await self._reserve(tenant, allowance, policy, wanted):
                return shortage
        now = monotonic()
        allowance.admit(tokens, now, heard_at=now + shared.lag)
        shared.announce(tenant)
        return Grant(tenant, allowance, tokens, now)

    async def _reserve(
        self, tenant: str, allowance: Allowance, policy: TenantPolicy, wanted: Reservation
    ) -> Shortage | None:
        """None if the request may be admitted, which must follow with no `await` between."""
        shared, shortage = self._shared, allowance.shortage(policy, wanted, monotonic())
        if shortage and allowance.peers:  # Its client may have seen a request there end already.
            await asyncio.sleep(shared.lag)
            shortage = allowance.shortage(policy, wanted, monotonic())
        if shortage or not shared.lag:
            return shortage
        allowance.reservations.append(wanted)
        shared.announce(tenant)
        try:
            await asyncio.sleep(shared.lag)
        finally:
            allowance.reservations.remove(wanted)
            shared.announce(tenant)
            shared.note_room(tenant)
        return allowance.shortage(policy, wanted, monotonic())

    async def _wait_in_line(
        self, tenant: str, sequences: list[Sequence], prompt: int, arrived: float
    ) -> Grant | Shortage | None:
        queue = self._flex[tenant]
        if queue.length < MAX_WAITING:
            queue.length += 1
            patience = min(FLEX_WAIT_SECONDS, sequences[0].request.deadline - monotonic())
            try:
                async with asyncio.timeout(patience), queue.turn:
                    return await self._wait_for_room(tenant, sequences, prompt, arrived)
            except TimeoutError:
                pass
            finally:
                queue.length -= 1
        return await self._try(tenant, sequences, prompt, time.time())

    async def _wait_for_room(
        self, tenant: str, sequences: list[Sequence], prompt: int, arrived: float
    ) -> Grant | None:
        while tenant in self._shared.by_tenant:
            if (seconds := self._flex[tenant].paused_until - monotonic()) <= 0:
                outcome = await self._try(tenant, sequences, prompt, arrived)
                if not isinstance(outcome, Shortage):
                    return outcome
                seconds = outcome.seconds
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._shared.room_for(tenant)
        return None


def _refusal(policy: TenantPolicy, shortage: Shortage) -> ApiError:
    if shortage.of_tokens:
        limit, code = f"{policy.tokens_per_minute} tokens a minute", "rate_limit_exceeded"
    else:
        limit, code = f"{policy.max_concurrent} open requests", "concurrency_limit_exceeded"
    seconds = max(1, math.ceil(shortage.seconds))
    message = f"This tenant is at its limit of {limit}. Try again in {seconds}s."
    return ApiError(429, message, code=code, retry_after=seconds)


def _too_large(prompt: int, most: int) -> ApiError:
    message = (
        f"This request's prompt has about {prompt} tokens, which is more than this tenant's limit "
        f"of {most} tokens a minute. Waiting will not help."
    )
    return ApiError(413, message, code="request_too_large", headers={"x-should-retry": "false"})
