"""Which of a model's workers have room for a request, where their context lengths differ.

A route is an aggregated worker, or a prefill worker and a decode worker that can be paired. If no
route has room, the request goes to the longest all the same. Our count may be too high, an engine
may cut the request to fit, and otherwise the client gets the refusal in the engine's own words.
"""

from controlplane.workers import Role, Worker
from proxy.routing.ranks import Pairing, pairing_of

UNKNOWN = 1 << 40  # A worker that does not tell its context length is tried with anything.
POOL_MARGIN = 1024  # Several of the largest pages.


def assumed(worker: Worker) -> int:
    return worker.max_model_len or UNKNOWN


def with_room(workers: list[Worker], needed: int) -> list[Worker]:
    """Those with room for so many tokens, if they make a route, or else the longest."""
    able = [worker for worker in workers if assumed(worker) >= needed]
    if _longest_routes(able):
        return able
    # A prefill worker may need no room for the answer, so it is the others that set the limit.
    longest = max((_told(w) for w in workers if not w.only_prefills), default=0)
    prefill = _longest_by_pairing(workers, Role.PREFILL)

    def least(worker: Worker) -> int:
        return min(needed, _told(prefill[pairing_of(worker)])) if worker.only_prefills else longest

    return [worker for worker in workers if _told(worker) >= least(worker)]


def longest_request(workers: list[Worker]) -> int | None:
    """The most tokens that fit on every leg of some route, as far as the workers tell."""
    routes = _longest_routes(workers) or [[worker] for worker in workers]
    lengths = (min(filter(None, map(_told, route)), default=0) for route in routes)
    return max(lengths, default=0) or None


def room_for_answer(worker: Worker, prompt_tokens: int, *, ignores_eos: bool) -> int | None:
    """The highest `max_tokens` that a worker takes, if it tells its size."""
    pool = worker.cache_tokens
    if pool and ignores_eos:  # SGLang never starts such a request if it reaches the pool's end.
        pool -= min(POOL_MARGIN, pool // 2)
    size = min(filter(None, (worker.max_model_len, pool)), default=None)
    return size and size - prompt_tokens - 1  # Some releases keep the last position free.


def _longest_routes(workers: list[Worker]) -> list[list[Worker]]:
    prefill, decode, aggregated = (
        _longest_by_pairing(workers, role).values()
        for role in (Role.PREFILL, Role.DECODE, Role.AGGREGATED)
    )
    pairs = [[first, second] for first in prefill for second in decode if first.pairs_with(second)]
    return pairs + [[worker] for worker in aggregated]


def _longest_by_pairing(workers: list[Worker], role: Role) -> dict[Pairing, Worker]:
    return {pairing_of(w): w for w in sorted(workers, key=_told) if role in w.roles}


def _told(worker: Worker) -> int:
    return worker.max_model_len or 0
