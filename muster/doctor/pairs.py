"""Which pairs to try, out of the many that a large cluster could make."""

from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from controlplane.workers import Role, Worker
from muster.doctor.verdicts import Verdicts

Pair = tuple[Worker, Worker]  # Prefill and decode.


def partners_of(worker: Worker, workers: Iterable[Worker]) -> list[Worker]:
    """The others that routing would pair it with."""
    others = (w for w in workers if w.model == worker.model and w.id != worker.id)
    others = (w for w in others if _hands_to(worker, w) or _hands_to(w, worker))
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


def _hands_to(first: Worker, second: Worker) -> bool:
    return first.role is Role.PREFILL and Role.DECODE in second.roles


def _pair(worker: Worker, partner: Worker) -> Pair:
    prefill, decode = (worker, partner) if _hands_to(worker, partner) else (partner, worker)
    return replace(prefill, also_decodes=False), replace(
        decode, role=Role.DECODE, also_decodes=False
    )
