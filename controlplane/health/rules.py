"""When a server counts as dead, and when as alive again.

Agents, monitors and the membership view all probe a server's `/health`, and hand each result to
`step`. That is a pure function from the old `Health` to the new one, so the caller owns the sockets
and the clock. A result that agrees with the present state ends any streak. One that disagrees
lengthens the streak, and a probe that could not be sent changes nothing.

A server that is alive becomes dead in one of two ways:

- It refuses a connection. Nothing listens on its port, so one probe is enough.
- It fails `FAILURES_TO_DIE` probes in a row, and `Timing.patience` has passed both since the first
  of them was sent and since any of its requests last made progress. A busy engine may be slow to
  answer a health check, but it goes on producing tokens.

If the caller suspects its own network, it marks the observation `doubtful`. Silence then has to
last `SELF_DOUBT` seconds before it counts as death. A dead server is alive again after
`SUCCESSES_TO_RECOVER` good probes in a row.
"""

from dataclasses import dataclass, replace
from enum import StrEnum
from math import inf

import msgspec

# One bad probe can be our own pause, and one good probe a dying process's last.
FAILURES_TO_DIE = 2
SUCCESSES_TO_RECOVER = 2

# When most workers fall silent at once, the prober's own network is the likelier fault.
SELF_DOUBT = 60.0


class ProbeResult(StrEnum):
    """What came of a probe, in the words that an eviction's reason uses."""

    WELL = "it is well"
    UNWELL = "its health check fails"
    SILENT = "its health check gets no answer"
    REFUSED = "it refuses connections"
    UNREACHABLE = "it cannot be reached"  # No connection was made, and none was refused.
    UNASKED = "it could not be asked"  # The prober ran out of descriptors or memory.

    @property
    def is_silence(self) -> bool:
        return self in (ProbeResult.SILENT, ProbeResult.UNREACHABLE)


class Finding(msgspec.Struct, frozen=True):
    """What one probe found: its result, and the cause if the result does not already say it."""

    result: ProbeResult = msgspec.field(name="answer")  # As witnesses send it.
    cause: str = ""

    @property
    def is_reply(self) -> bool:
        """Whether the server itself spoke. Anything else may be the work of a firewall."""
        return self.result in (ProbeResult.WELL, ProbeResult.UNWELL) and self != NO_REPLY

    def __str__(self) -> str:
        return f"{self.result}: {self.cause}" if self.cause else str(self.result)


NO_REPLY = Finding(ProbeResult.UNWELL, "the connection ended without an HTTP reply")


@dataclass(frozen=True)
class Timing:
    """How often to probe, and how long to wait.

    A frozen server is found within interval + 2 x timeout, which is 11 s by default.
    """

    interval: float = 3.0  # Under the 5 s after which engines close an idle connection.
    timeout: float = 4.0  # SGLang's check generates a token, and takes a second or more.

    @property
    def patience(self) -> float:
        """How long a server may fail its checks while none of its requests progress."""
        return 1.5 * self.timeout


@dataclass(frozen=True, slots=True)
class Observation:
    """One probe's result, with what else the rules need to know about the server."""

    result: ProbeResult
    asked_at: float
    progressed_at: float = -inf  # When a request on this server last moved.
    doubtful: bool = False  # Whether silence may well be the prober's own fault.


@dataclass(frozen=True, slots=True)
class Health:
    alive: bool = True
    streak: int = 0  # Probes in a row that contradict `alive`.
    since: float = 0.0  # When the first of them was sent.


def step(health: Health, seen: Observation, now: float, timing: Timing) -> Health:
    """The server's health after one more observation."""
    if seen.result is ProbeResult.UNASKED:
        return health
    if (seen.result is ProbeResult.WELL) == health.alive:
        return Health(health.alive)
    since = health.since if health.streak else seen.asked_at
    health = replace(health, streak=health.streak + 1, since=since)
    if health.alive:
        return Health(alive=False) if _is_dead(health, seen, now, timing) else health
    return Health(alive=True) if health.streak >= SUCCESSES_TO_RECOVER else health


def _is_dead(health: Health, seen: Observation, now: float, timing: Timing) -> bool:
    if seen.result is ProbeResult.REFUSED:
        return True
    if seen.result.is_silence and seen.doubtful and now - health.since < SELF_DOUBT:
        return False
    last_sign_of_life = max(health.since, seen.progressed_at)  # Busy is not dead.
    return health.streak >= FAILURES_TO_DIE and now - last_sign_of_life >= timing.patience
