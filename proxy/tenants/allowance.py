"""One tenant's use of its limits, across all replicas. It does no I/O, and is given the time.

Tokens count for a minute from when they were charged, so no minute has more than the limit. A
request is charged an estimate when it is admitted, and the true count when it ends.

Replicas hear of each other's requests a moment late. While there is so much room that every replica
could take as much as this one just has, that does no harm. Otherwise a request first announces a
reservation, and waits until the others must have heard of it. It then goes ahead if it fits beside
all that has been admitted, and beside the reservations that came before its own.
"""

from collections import deque
from math import inf
from typing import NamedTuple

from controlplane.feeds.limits import Reservation, Spending, TenantUse
from controlplane.tenancy.policy import TenantPolicy

WINDOW_SECONDS = 60.0
FIRST_GUESS_OF_OUTPUT = 512  # Tokens, until an answer has shown what is usual for the tenant.

_LEARNING_RATE = 0.2  # Of the means, which so follow about the last ten requests.
_OWN = ""  # In place of a replica's id.


class Shortage(NamedTuple):
    of_tokens: bool  # Or else of room for another open request.
    seconds: float  # Until there should be room, if nothing else is admitted.


class Allowance:
    def __init__(self, replica_id: str) -> None:
        self.requests = 0  # This replica's, like the reservations.
        self.reservations: list[Reservation] = []
        self.peers: dict[str, TenantUse] = {}
        self._replica_id = replica_id
        # By replica and second: when they lapse, and the tokens. At most 61 for each replica.
        self._spent: dict[tuple[str, int], tuple[float, int]] = {}
        self._total = 0
        self._next_lapse = inf
        self.last_lapse = 0.0  # When all that has been spent will have lapsed.
        self._unreported: set[int] = set()  # Seconds.
        self._unheard: deque[tuple[float, int]] = deque()  # When peers will know, and the tokens.
        self._unheard_tokens = 0
        self._mean_output: float | None = None
        self._mean_seconds: float | None = None

    @property
    def open_requests(self) -> int:
        if not self.peers:
            return self.requests
        return self.requests + sum(peer.requests for peer in self.peers.values())

    def tokens(self, now: float) -> int:
        """Those of the last minute."""
        if now >= self._next_lapse:
            self._spent = {key: each for key, each in self._spent.items() if each[0] > now}
            self._total = sum(tokens for _, tokens in self._spent.values())
            self._next_lapse = min((lapses for lapses, _ in self._spent.values()), default=inf)
            self._unreported = {s for s in self._unreported if (_OWN, s) in self._spent}
        return self._total

    def seconds_until(self, tokens: int, now: float) -> float:
        """How long it takes until the last minute has no more than so many."""
        left, when = self.tokens(now), now
        for lapses, spent in sorted(self._spent.values()):
            if left <= tokens:
                break
            left, when = left - spent, lapses
        return when - now

    def expected_output(self, max_tokens: int | None) -> int:
        """Clients ask for far more than they get, so their limit is only a bound."""
        usual = FIRST_GUESS_OF_OUTPUT if self._mean_output is None else round(self._mean_output)
        return max(0, min(usual, max_tokens or usual))

    def has_plenty(self, policy: TenantPolicy, tokens: int, replicas: int, now: float) -> bool:
        """Whether a request fits even if each other replica has just admitted as much as we."""
        while self._unheard and self._unheard[0][0] <= now:
            self._unheard_tokens -= self._unheard.popleft()[1]
        if self.reservations or (self.peers and any(p.reservations for p in self.peers.values())):
            return False
        others = replicas - 1
        if most := policy.max_concurrent:
            unheard = min(len(self._unheard), self.requests) + 1
            if self.open_requests + 1 + others * unheard > most:
                return False
        if most := policy.tokens_per_minute:
            return self.tokens(now) + tokens + others * (self._unheard_tokens + tokens) <= most
        return True

    def shortage(self, policy: TenantPolicy, wanted: Reservation, now: float) -> Shortage | None:
        """What keeps a request from being admitted, if anything."""
        place = (wanted.arrived, self._replica_id)
        ahead = [each for each in self.reservations if each.arrived < wanted.arrived]
        for replica_id, peer in self.peers.items():
            ahead += [each for each in peer.reservations if (each.arrived, replica_id) < place]
        if most := policy.tokens_per_minute:
            room = most - wanted.tokens - sum(each.tokens for each in ahead)
            if self.tokens(now) > room:
                seconds = self.seconds_until(room, now) if room >= 0 else WINDOW_SECONDS
                return Shortage(True, seconds)
        if (most := policy.max_concurrent) and self.open_requests + len(ahead) >= most:
            return Shortage(False, self.seconds_between_ends(most))
        return None

    def seconds_between_ends(self, open_requests: int) -> float:
        return min((self._mean_seconds or 1.0) / open_requests, WINDOW_SECONDS)

    def admit(self, tokens: int, now: float, heard_at: float) -> None:
        self.requests += 1
        self._unheard.append((heard_at, tokens))
        self._unheard_tokens += tokens
        self._charge(int(now), tokens, now)

    def settle(self, admitted_at: float, surplus: int, now: float) -> None:
        """End a request that has used `surplus` more tokens than it was charged, or fewer."""
        self.requests -= 1
        self.tokens(now)
        if surplus > 0:
            self._charge(int(now), surplus, now)
        elif (_OWN, int(admitted_at)) in self._spent:
            self._charge(int(admitted_at), surplus, now)

    def learn(self, output_tokens: float, seconds: float) -> None:
        """From an answer that was completed."""
        self._mean_output = _moved(self._mean_output, output_tokens)
        self._mean_seconds = _moved(self._mean_seconds, seconds)

    def report(self, now: float, *, whole: bool) -> TenantUse:
        """For peers: all of this replica's use, or what has changed since the last such report."""
        self.tokens(now)
        if whole:
            seconds = {second for replica_id, second in self._spent if replica_id == _OWN}
        else:
            seconds, self._unreported = self._unreported, set()
        spent = ((second, *self._spent[_OWN, second]) for second in seconds)
        spendings = [Spending(second, lapses - now, tokens) for second, lapses, tokens in spent]
        return TenantUse(self.requests, [*self.reservations], spendings)

    def hear(self, replica_id: str, use: TenantUse, now: float) -> None:
        self.tokens(now)
        for each in use.spendings:
            lapses = now + min(each.lapses_in, WINDOW_SECONDS)
            self._set((replica_id, each.second), lapses, each.tokens)
        if use.requests or use.reservations:
            self.peers[replica_id] = TenantUse(use.requests, use.reservations)
        else:
            self.peers.pop(replica_id, None)

    def _charge(self, second: int, tokens: int, now: float) -> None:
        if tokens:
            lapses, before = self._spent.get((_OWN, second)) or (now + WINDOW_SECONDS, 0)
            self._set((_OWN, second), lapses, before + tokens)
            self._unreported.add(second)

    def _set(self, key: tuple[str, int], lapses: float, tokens: int) -> None:
        self._total += tokens - self._spent.get(key, (0.0, 0))[1]
        self._spent[key] = lapses, tokens
        self._next_lapse = min(self._next_lapse, lapses)
        self.last_lapse = max(self.last_lapse, lapses)


def _moved(mean: float | None, sample: float) -> float:
    return sample if mean is None else mean + _LEARNING_RATE * (sample - mean)
