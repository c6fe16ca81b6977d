"""How far another machine's steady clock is from ours."""

from dataclasses import dataclass
from math import inf
from time import monotonic
from typing import Self

import httpx
import msgspec

CLOCK_PATH = "/steady_clock_offset"

MAX_DRIFT = 100e-6  # Seconds a second, between two ordinary crystals.


class Reading(msgspec.Struct):
    """The other side's clock when our question reached it, and when its answer left."""

    receive_ts: float
    transmit_ts: float


@dataclass(frozen=True, slots=True)
class ClockOffset:
    """Bounds on their clock minus ours, as they stood at the time `at` on ours.

    A delay on either side loosens only one bound, so the overlap of several exchanges is tighter
    than the best of them.
    """

    least: float = -inf
    most: float = inf
    at: float = 0.0

    @property
    def seconds(self) -> float:
        return (self.least + self.most) / 2

    def doubt(self, now: float) -> float:
        return self.most - self.least + 2 * MAX_DRIFT * (now - self.at)

    def narrowed(self, asked: float, reading: Reading, answered: float) -> Self:
        least, most = reading.transmit_ts - answered, reading.receive_ts - asked
        drift = MAX_DRIFT * (answered - self.at)
        overlap = max(least, self.least - drift), min(most, self.most + drift)
        if overlap[0] <= overlap[1]:  # Otherwise the other machine has been restarted.
            least, most = overlap
        return type(self)(least, most, answered)


async def measure(client: httpx.AsyncClient, url: str, known: ClockOffset) -> ClockOffset:
    asked = monotonic()
    reply = await client.get(url + CLOCK_PATH)
    answered = monotonic()
    reading = msgspec.json.decode(reply.raise_for_status().content, type=Reading)
    return known.narrowed(asked, reading, answered)
