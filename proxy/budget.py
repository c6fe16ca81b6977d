"""The memory that requests may make a replica hold.

Each request has an `Account`. Whatever it causes to be kept is charged there before it is kept: its
body, its sequences, its tokens, its workers' answers, and what its client has yet to read. Closing
the account frees all of that at once, so no way of ending a request can leak a charge.

A replica under pressure must finish what it has begun. So the budget has levels: new requests are
refused first, then the few that want far more than the rest, and ordinary ones last. With the three
shares that are set aside below, the levels add up to less than 1.5 times the limit.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from math import inf
from time import monotonic
from typing import Self, TypeVar

from proxy.descriptors import ORDINARY_REQUEST, Descriptors
from proxy.protocol.errors import NoRoom

T = TypeVar("T")

MIB = 1024 * 1024

DEFAULT_LIMIT = 1024 * MIB
# A smaller limit binds bodies alone. The rest keeps this much, or no large answer could pass.
MIN_SCALE = 64 * MIB

# How full the budget may be, as a multiple of the limit, for each kind of charge to succeed.
OPTIONAL_WORK_LEVEL = 0.5  # Tokenizing for a better route must never cost a request its place.
NEW_REQUEST_LEVEL = 1.0625
HEDGE_LEVEL = 1.125  # Of a request that is stuck. Such requests may be what has filled the budget.
LARGE_REQUEST_LEVEL = 1.1875
SMALL_REQUEST_LEVEL = 1.25
SMALL_REQUEST_BYTES = MIB

WAITING_ROOM_SHARE = 1 / 16  # For connections that have no request admitted.
TOKEN_CACHE_SHARE = 1 / 8  # For the tokens of recent chats.
HISTORIES_SHARE = 1 / 32  # For the translations of recent conversations.

# Of the memory, the descriptors and the open requests. Flex requests may wait for minutes, and
# would otherwise fill the replica until it refused the very requests that they give way to.
FLEX_SHARE = 1 / 2

# An open stream measures 28 KB with its client's connection, which is charged beside this. The rest
# is for small buffers, which need not be counted singly.
SEQUENCE_BYTES = 40 * 1024
SMALL_BUFFER_BYTES = 8 * 1024

RETRY_SECONDS = 0.1  # Between looks, for whoever waits for room.

# Parsing and tokenizing release the GIL in part. Two keep one huge prompt from holding up the next.
THREADS = 2
_POOL = ThreadPoolExecutor(THREADS, "large-request")


class Budget:
    def __init__(self, limit: int = DEFAULT_LIMIT, max_requests: float = inf) -> None:
        self.limit = limit
        self.max_requests = max_requests
        self.flex_share = 0.0  # Each flex request counts by the limit of which it takes the most.
        self.scale = max(limit, MIN_SCALE)
        self.descriptors = Descriptors()
        self.threads = asyncio.Semaphore(THREADS)
        self.used = 0
        self.bodies = 0  # The part of `used` that the limit itself binds.
        self.intake = self.scale * NEW_REQUEST_LEVEL

    def refusal(self, *, final: bool = False, admitted: bool = False) -> NoRoom:
        limit = f"{self.limit} bytes of memory for requests"
        return NoRoom(limit, final=final, admitted=admitted, resource="memory")


class Account:
    """One request's part of the budget. Once it is closed, it counts nothing."""

    __slots__ = (
        "_body_bytes",
        "_budget",
        "_descriptors",
        "_flex_share",
        "_open",
        "_prefill_legs",
        "held",
        "sequences",
    )

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._open = True
        self.held = self._body_bytes = self._descriptors = self._prefill_legs = 0
        self.sequences = 0
        self._flex_share = 0.0

    @classmethod
    def uncounted(cls) -> Self:
        """For work that no client's request has caused."""
        return cls(Budget())

    @property
    def is_greedy(self) -> bool:
        """Whether it should do without whatever it can, to leave room for what it cannot."""
        return self.held > self._budget.scale * OPTIONAL_WORK_LEVEL

    def take_body(self, size: int) -> None:
        budget = self._budget
        if budget.bodies + size > budget.limit or budget.used + size > budget.intake:
            raise budget.refusal()
        budget.bodies += size
        budget.used += size
        self._body_bytes += size
        self.held += size

    def admit(self, size: int, sequences: int) -> None:
        """Take what a request needs before any worker is asked: `size` bytes, and descriptors.

        It needs one for its client, and two for the legs of each sequence.
        """
        budget, descriptors = self._budget, self._budget.descriptors
        if budget.used + size > budget.intake:
            raise budget.refusal(final=self.held + size > budget.intake)
        count = 2 * sequences + (not self._descriptors)
        if descriptors.promised + count > descriptors.for_requests:
            total = self._descriptors + count
            raise descriptors.refusal(final=total > descriptors.for_requests >= ORDINARY_REQUEST)
        descriptors.promised += count
        self._descriptors += count
        self._prefill_legs += sequences
        self.sequences += sequences
        budget.used += size
        self.held += size

    def admit_as_flex(self) -> None:
        """For a request that has been admitted. One flex request always fits, however large."""
        budget = self._budget
        share, resource = max(
            (max(self._body_bytes / budget.limit, self.held / budget.scale), "memory"),
            (self._descriptors / max(1, budget.descriptors.for_requests), "open_files"),
            (1 / budget.max_requests, "concurrency"),
        )
        if budget.flex_share >= FLEX_SHARE:
            limit = "flex requests, which may take half of its memory, open files and requests"
            raise NoRoom(limit, resource=resource)
        if self._open:
            self._flex_share = share
            budget.flex_share += share

    def afford(self, size: int) -> None:
        """Raise unless there is room for something that will be gone before the next `await`."""
        small = self.held + size <= SMALL_REQUEST_BYTES
        level = self._budget.scale * (SMALL_REQUEST_LEVEL if small else LARGE_REQUEST_LEVEL)
        if self._budget.used + size > level:
            raise self._budget.refusal(final=self.held + size > level, admitted=True)

    def hold(self, size: int) -> None:
        """Charge for something that an admitted request needs. A negative size frees."""
        if self._open:
            if size > 0:
                self.afford(size)
            self._budget.used += size
            self.held += size

    def free(self, size: int) -> None:
        self.hold(-size)

    def free_prefill_descriptor(self) -> None:
        """A sequence has been prefilled, or needs no prefill leg."""
        if self._prefill_legs:
            self._prefill_legs -= 1
            self._descriptors -= 1
            self._budget.descriptors.promised -= 1

    async def regain_prefill_descriptor(self, deadline: float) -> None:
        """For a sequence that has to be prefilled again. It waits its turn until `deadline`."""
        descriptors = self._budget.descriptors
        while descriptors.promised >= descriptors.for_retries and monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(RETRY_SECONDS)
        if self._open:
            self._prefill_legs += 1
            self._descriptors += 1
            descriptors.promised += 1

    def room_for_hedge(self) -> "Account | None":
        """What a second try needs beside the first, for the caller to close. None if it lacks."""
        budget, descriptors = self._budget, self._budget.descriptors
        fits = budget.used + SEQUENCE_BYTES <= budget.scale * HEDGE_LEVEL
        # It keeps its descriptors for a whole answer, so it leaves two for resumes to prefill on.
        if not fits or descriptors.promised + 2 > descriptors.for_retries - 2:
            return None
        room = Account(budget)
        room.hold(SEQUENCE_BYTES)
        room._descriptors = 2
        descriptors.promised += 2
        return room

    async def in_thread(
        self, work: Callable[[], T], scratch: int = 0, *, optional: bool = False
    ) -> T:
        """Run `work`, which needs `scratch` bytes meanwhile, without holding up the event loop."""
        budget = self._budget
        async with budget.threads:
            if optional and budget.used + scratch > budget.scale * OPTIONAL_WORK_LEVEL:
                raise budget.refusal()
            self.hold(scratch)
            running = asyncio.get_running_loop().run_in_executor(_POOL, work)
            try:
                return await asyncio.shield(running)
            except asyncio.CancelledError:
                # A thread cannot be stopped, so what it holds stays charged until it ends.
                await asyncio.wait([running])
                running.exception()
                raise
            finally:
                self.free(scratch)

    def close(self) -> None:
        if self._open:
            self._open = False
            budget = self._budget
            budget.used -= self.held
            budget.bodies -= self._body_bytes
            budget.flex_share -= self._flex_share
            budget.descriptors.promised -= self._descriptors
            self._prefill_legs = 0
