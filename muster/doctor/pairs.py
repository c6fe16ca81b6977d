"""Which pairs to try, out of the many that a large cluster could make."""

from collections import Counter
from collections.abc import Iterable, Sequence

from controlplane.workers import Role, Worker
from muster.doctor.verdicts import Verdicts

Pair = tuple[Worker, Worker]  # Prefill and decode.

_OTHER_ROLE = {Role.PREFILL: Role.DECODE, Role.DECODE: Role.PREFILL}


def partners_of(worker: Worker, workers: Iterable[Worker]) -> list[Worker]:
    """Those that routing would pair it with."""
    role = _OTHER_ROLE.get(worker.role)
    others = (other for other in workers if other.role is role and other.model == worker.model)
    return list(filter(worker.pairs_with, others))


def first_pairs(workers: Sequence[Worker]) -> list[Pair]:
    """Few pairs that have every worker in one, with the work spread evenly."""
    pairs, uses = [], Counter[str]()
    for worker in workers:
        if not uses[worker.id] and (partners := partners_of(worker, workers)):
            partner = min(partners, key=lambda other: uses[other.id])
            uses.update((worker.id, partner.id))
            pairs.append(_pair(worker, partner))
    return pairs


def second_pairs(
    workers: Sequence[Worker], first: Iterable[Pair], verdicts: Verdicts
) -> list[Pair]:
    """One more partner for each worker that is in doubt, and a sound one if there is any."""
    pairs, met = [], {frozenset((prefill.id, decode.id)) for prefill, decode in first}
    soundest_first = sorted(workers, key=verdicts.is_suspect)
    for worker in filter(verdicts.is_in_doubt, workers):
        for partner in partners_of(worker, soundest_first):
            if (ids := frozenset((worker.id, partner.id))) not in met:
                met.add(ids)
                pairs.append(_pair(worker, partner))
                break
    return pairs


def _pair(worker: Worker, partner: Worker) -> Pair:
    return (worker, partner) if worker.role is Role.PREFILL else (partner, worker)
