"""Faults that a test can inject. `docs/devengine.md` describes each."""

import asyncio
from typing import Annotated, Literal

import msgspec

Count = Annotated[int, msgspec.Meta(ge=0)]
Seconds = Annotated[float, msgspec.Meta(ge=0)]
Status = Annotated[int, msgspec.Meta(ge=400, le=599)]

MAX_PADDING = 64 * 2**20  # Far beyond any reader's limit on one event.


class Faults(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    times: Count | None = None  # How many more requests suffer; None is all of them.

    # Before the answer.
    status: Status | None = None
    null_body: bool = False
    reset: bool = False
    reset_reused_connections: bool = False
    header_delay: Seconds = 0
    hold_until_open: Count = 0
    transfer_fails_from: int | None = None

    # After so many tokens.
    error_after: Count | None = None
    finish_error_after: Count | None = None
    stall_after: Count | None = None
    cut_after: Count | None = None
    cut_inside_event: bool = False
    finish_at_first_token: bool = False

    # How a stream is written.
    cut_after_events: Count | None = None
    byte_at_a_time: bool = False
    crlf: bool = False
    no_done: bool = False
    pad_first_event: Annotated[int, msgspec.Meta(ge=0, le=MAX_PADDING)] = 0

    # Not tied to a request, so `times` does not count these.
    health: Status | Literal["hang"] | None = None
    health_delay: Seconds = 0
    drop_kv_events: Count = 0
    restart_kv_events: bool = False


NO_FAULTS = Faults()


class FaultPlan:
    """One worker's current faults, and what is left of their counts."""

    def __init__(self) -> None:
        self._released = asyncio.Event()
        self.set(NO_FAULTS)

    def set(self, faults: Faults) -> None:
        self.current = faults
        self._requests_left = faults.times
        self._events_to_drop = faults.drop_kv_events
        self._release()
        self._crowd_gathered = False

    def for_next_request(self) -> Faults:
        if self._requests_left is None:
            return self.current
        if self._requests_left == 0:
            return NO_FAULTS
        self._requests_left -= 1
        return self.current

    def drops_next_event(self) -> bool:
        if self._events_to_drop == 0:
            return False
        self._events_to_drop -= 1
        return True

    async def hang(self) -> None:
        """Wait until the faults are set again."""
        await self._released.wait()

    async def gather_crowd(self, open_requests: int, wanted: int) -> None:
        """Hold requests until enough are open at once, and none after that."""
        if self._crowd_gathered:
            return
        if open_requests < wanted:
            await self.hang()
        else:
            self._crowd_gathered = True
            self._release()

    def _release(self) -> None:
        self._released.set()
        self._released = asyncio.Event()
