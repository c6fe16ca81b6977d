"""Load that this replica has put on targets. Each booking is released exactly once."""

from collections import defaultdict
from collections.abc import Callable
from operator import attrgetter
from typing import Protocol

from proxy.routing.breakers import Breakers, Fault, Leg
from proxy.routing.ranks import Member, Target

MAX_UNSHARED_PROMPTS = 1024  # Reports go out every few milliseconds; this is for a stuck host.


class Host(Protocol):
    """What routing needs from whoever runs it: an event loop, or a simulation."""

    def now(self) -> float: ...

    def wake_at(self, when: float) -> None:
        """Call `Router.wake` at this time, or earlier."""

    def load_changed(self) -> None:
        """There is something for a load report to tell."""


class Ledger:
    """What bookings write to, and what the next load report is made from."""

    def __init__(self, host: Host, on_room: Callable[[Target], None]) -> None:
        self.host = host
        self.on_room = on_room
        self.breakers = Breakers()
        self.changed: set[Member] = set()
        self.routed: list[tuple[Target, list[int]]] = []
        self.host_knows = False  # That there is news. It is told once for each report.
        self.replicas = 1  # Those that share load, this one included.
        self.prefilling_by_model: dict[str, int] = defaultdict(int)

    @property
    def prefilling(self) -> int:
        return sum(self.prefilling_by_model.values())

    def forget_news(self) -> None:
        self.changed.clear()
        self.routed.clear()
        self.host_knows = False

    def touch(self, member: Member) -> None:
        self.changed.add(member)
        if not self.host_knows:
            self.host_knows = True
            self.host.load_changed()


class Booking:
    """One leg of a request, on one target."""

    __slots__ = (
        "_active",
        "_credited",
        "_found_idle",
        "_guessed",
        "_held",
        "_ledger",
        "_model",
        "_started",
        "_uncached",
        "pair",
        "predicted_hit",
        "rank",
        "target",
        "tokens",
        "worker",
    )

    def __init__(self, ledger: Ledger, target: Target, tokens: int, now: float) -> None:
        member = target.member
        self.target = target
        self.worker = member.worker
        self.rank = target.rank if member.worker.dp_ranks > 1 else None
        self.predicted_hit = 0
        self.pair: tuple[str, str] | None = None
        self._ledger = ledger
        self.tokens = tokens
        self._started = now
        self._active = self._held = True
        self._uncached = 0  # Not 0 while it is in the target's prefill backlog.
        self._guessed = 0
        self._found_idle = False
        self._credited: list[int] | None = None
        target.active += 1
        target.tokens += tokens
        member.held += 1
        ledger.touch(member)

    def credit(self, keys: list[int], renewed: int) -> None:
        """Let every replica count on the blocks that this request is about to compute."""
        ledger = self._ledger
        self.target.cache.credit(keys, renewed)
        self._credited = keys[renewed:]
        if ledger.replicas > 1 and len(ledger.routed) < MAX_UNSHARED_PROMPTS:
            ledger.routed.append((self.target, keys))

    def time_prefill(self, prompt_tokens: int, model: str) -> None:
        """Enter the target's backlog until `prefilled` or `release`."""
        self._uncached = max(1, prompt_tokens - self.predicted_hit)
        self._found_idle = not self.target.prefill.requests
        self.target.prefill.start(1, self._uncached, self._started)
        self._model = model  # Whose queue it counts in meanwhile.
        self._ledger.prefilling_by_model[model] += 1

    def guess_prefill(self, prompt_tokens: int) -> None:
        """For a leg that will show no first token: it takes the time that it is expected to."""
        self._guessed = prompt_tokens - self.predicted_hit
        self.target.prefill.expect(self._guessed, self._started)

    def prefilled(self, cached_tokens: int | None = None) -> None:
        """Prefill is over here: the context leg has answered, or a lone leg has a first token."""
        target = self.target
        self._credited = None
        if not target.decodes:
            self._deactivate()
        if self._uncached:
            uncached = self._leave_backlog()
            now = self._ledger.host.now()
            computed = uncached
            if cached_tokens is not None:
                computed = max(1, uncached + self.predicted_hit - cached_tokens)
            target.prefill.learn(computed, self._started, self._found_idle, now)
            target.prefill.finish(1, uncached, now)
            target.prefills += 1
            self._ledger.on_room(target)
        self._ledger.touch(target.member)

    def release(self) -> None:
        if not self._held:
            return
        target = self.target
        self._held = False
        target.member.held -= 1
        self._deactivate()
        if self._uncached:
            uncached = self._leave_backlog()
            # Where there are KV events, they will tell if the blocks were computed after all.
            if self._credited and target.cache.stored_blocks:
                target.cache.withdraw(self._credited)
            target.prefill.abandon(1, uncached)
            self._ledger.on_room(target)
        elif self._guessed:
            target.prefill.refund(self._guessed, self._started, self._ledger.host.now())
            self._ledger.on_room(target)
        self._ledger.touch(target.member)

    def started(self) -> None:
        if self._ledger.breakers.troubled:
            self._ledger.breakers.started(self.leg)

    def paused(self) -> None:
        """Its stream fell silent, while the worker made progress on others."""
        if self.target.member.present:
            self._ledger.breakers.paused(self.leg, self._ledger.host.now())

    def succeeded(self) -> None:
        if self._ledger.breakers.troubled:
            self._ledger.breakers.succeeded(self.leg)

    def note_fault(self, detail: str) -> None:
        """For status pages. `detail` completes "The worker ..."."""
        self.target.member.last_fault = detail

    def failed(self, *, certain: bool, stalled: bool = False) -> None:
        """`certain`: the transport failed, or a deadline passed (`stalled`). Else it answered."""
        if self.target.member.present:
            fault = Fault.STALL if stalled else Fault.UNREACHABLE if certain else Fault.ERROR
            self._ledger.breakers.failed(self.leg, fault, self._ledger.host.now())

    @property
    def leg(self) -> Leg:
        return Leg(self.worker.id, self.pair, self._started)

    def _deactivate(self) -> None:
        if self._active:
            self._active = False
            self.target.active -= 1
            self.target.tokens -= self.tokens

    def _leave_backlog(self) -> int:
        uncached, self._uncached = self._uncached, 0
        self._ledger.prefilling_by_model[self._model] -= 1
        return uncached


class Placement:
    """The bookings of one try at a request."""

    __slots__ = ("_book_partner", "decode", "prefill", "prompt_tokens", "queued")

    def __init__(
        self,
        context: Booking | None,
        generation: Booking,
        prompt_tokens: int,
        queued: float,
        _book_partner: Callable[[Booking], Booking | None] | None = None,
    ) -> None:
        self.prefill = context  # None when `decode` serves the request alone.
        self.decode = generation
        # Exact with a tokenizer and a policy that reads prompts. Otherwise it is an estimate.
        self.prompt_tokens = prompt_tokens
        self.queued = queued  # Seconds waited in the proxy.
        self._book_partner = _book_partner

    def move_decode(self) -> bool:
        """Book another decode worker, which the request does not avoid. False if there is none."""
        if self.prefill is None or self._book_partner is None:
            return False
        partner = self._book_partner(self.prefill)
        if partner is None:
            return False
        self.decode.release()
        self.decode = partner
        return True

    def release(self) -> None:
        if self.prefill is not None:
            self.prefill.release()
        self.decode.release()

    # The names of release 0.1.0.
    context = property(attrgetter("prefill"))
    generation = property(attrgetter("decode"))
    move_generation = move_decode
