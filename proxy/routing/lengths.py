"""Which of a model's workers have room for a request, where their context lengths differ.

A route is an aggregated worker, or a prefill worker and a decode worker that can be paired. If no
route has room, the request goes to the longest all the same. Our count may be too high, an engine
may cut the request to fit, and otherwise the client gets the refusal in the engine's own words.
"""

from controlplane.workers import Role, Worker

UNKNOWN = 1 << 40  # A worker that does not tell its context length is tried with anything.


def assumed(worker: Worker) -> int:
    return worker.max_model_len or UNKNOWN


def with_room(workers: list[Worker], needed: int) -> list[Worker]:
    """Those with room for so many tokens, if they make a route, or else the longest."""
    able = [worker for worker in workers if assumed(worker) >= needed]
    decode = _longest_by_pairing(able, Role.DECODE)
    prefill = _longest_by_pairing(able, Role.PREFILL)
    if decode.keys() & prefill.keys() or any(w.role is Role.AGGREGATED for w in able):
        return able
    # A prefill worker may need no room for the answer, so it is the others that set the limit.
    longest = max((_told(w) for w in workers if w.role is not Role.PREFILL), default=0)
    prefill = _longest_by_pairing(workers, Role.PREFILL)
    return [
        worker
        for worker in workers
        if _told(worker)
        >= (min(needed, prefill[_pairing(worker)]) if worker.role is Role.PREFILL else longest)
    ]


def longest_request(workers: list[Worker]) -> int | None:
    """The most tokens that fit on every leg of some route, as far as the workers tell."""
    prefill = _longest_by_pairing(workers, Role.PREFILL)
    decode = _longest_by_pairing(workers, Role.DECODE)
    routes = [(prefill[pairing], decode[pairing]) for pairing in prefill.keys() & decode.keys()]
    routes += [(_told(worker), 0) for worker in workers if worker.role is Role.AGGREGATED]
    return max((min(filter(None, legs), default=0) for legs in routes), default=0) or None


def _told(worker: Worker) -> int:
    return worker.max_model_len or 0


def _pairing(worker: Worker) -> tuple[str, str]:
    return worker.engine, worker.pairing


def _longest_by_pairing(workers: list[Worker], role: Role) -> dict[tuple[str, str], int]:
    return {_pairing(w): _told(w) for w in sorted(workers, key=_told) if w.role is role}
