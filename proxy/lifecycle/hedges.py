"""A hedge is a second run of the dispatcher's loop beside the first.

The watchdog starts one for a request that is not streamed and seems stuck. The first attempt is not
cut, since its worker may only be busy, and whichever run answers first wins.
"""

import asyncio
from collections.abc import Awaitable, Callable
from math import inf
from time import monotonic

from proxy.lifecycle.attempt import Attempt
from proxy.lifecycle.relays import Relay
from proxy.lifecycle.retries import RetryBudget, RetrySettings, RetryState
from proxy.protocol.errors import ApiError, NoRoom, detach
from proxy.request import Sequence
from proxy.upstream.faults import WorkerFault


class Hedges:
    def __init__(
        self,
        settings: RetrySettings,
        least_pause: float,
        try_until_done: Callable[[Sequence, Relay, RetryState], Awaitable[None]],
    ) -> None:
        """`least_pause` lies between a hedge that has failed and the same attempt's next."""
        self._settings = settings
        self._least_pause = least_pause
        self._try_until_done = try_until_done
        # Stuck requests ask again and again, which must not use up the retries of the others.
        self._budget = RetryBudget(monotonic())

    def start(self, original: Attempt, fault: WorkerFault) -> bool:
        """A hedge counts as a retry. False if the replica has no room for one yet."""
        sequence = original.sequence
        if sequence.timeline.retries >= self._settings.max_retries:
            original.rescue_after = inf
            return True
        if (room := sequence.request.account.room_for_hedge()) is None:
            return False
        if not self._budget.spend(monotonic()):
            room.close()
            return False
        sequence.timeline.retries += 1
        original.hedge = asyncio.create_task(self._run(original, fault))
        original.hedge.add_done_callback(lambda _: room.close())
        return True

    async def _run(self, original: Attempt, fault: WorkerFault) -> bool:
        sequence = original.sequence
        hedge = sequence.hedged(original.awaited_workers)
        retry_state = RetryState(self._settings, self._budget, lambda: False, monotonic())
        try:
            await self._try_until_done(hedge, original.relay, retry_state)
        except ApiError as error:
            detach(error)
            # A hedge that was only turned away has cost no worker anything, and so is no retry.
            refused = (
                error.status in (429, 503)
                and not isinstance(error, NoRoom)
                and retry_state.cost_nothing
            )
            timeline = sequence.timeline
            timeline.retries = timeline.retries - 1 if refused else hedge.timeline.retries
            original.rescue_after = monotonic() + max(error.retry_after or 0.0, self._least_pause)
            return False
        sequence.timeline = hedge.timeline
        original.fail(fault)
        return True
