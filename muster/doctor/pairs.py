"""Which pairs to try, out of the many that a large cluster could make."""

from collections import Counter
from collections.abc import Iterable, Sequence

from controlplane.workers import Role, Worker
from muster.doctor.private_proxy import in_role
from muster.doctor.verdicts import Verdicts

Pair = tuple[Worker, Worker]  # Prefill and decode.


def partners_of(worker: Worker, workers: Iterable[Worker]) -> list[Worker]:
    """The others that routing would pair it with."""
    others = (w for w in workers if w.model == worker.model and worker.complements(w))
    return list(filter(worker.pairs_with, others))


def first_pairs(workers: Sequence[Worker]) -> list[Pair]:
    """Few pairs that have every worker in one, with the work spread evenly.

    A worker of any role is at each end of one.
    """
    pairs, uses, tried = [], Counter[str](), set[tuple[str, Role]]()
    for worker in workers:
        for role in (Role.PREFILL, Role.DECODE) if worker.any_role else (None,):
            if (worker.id, role) in tried or (role is None and uses[worker.id]):
                continue
            if options := _pairs_of(worker, workers, role):
                prefill, decode = min(options, key=lambda pair: sum(uses[w.id] for w in pair))
                uses.update((prefill.id, decode.id))
                tried.update(((prefill.id, Role.PREFILL), (decode.id, Role.DECODE)))
                pairs.append(_in_fixed_roles(prefill, decode))
    return pairs


def second_pairs(
    workers: Sequence[Worker], first: Iterable[Pair], verdicts: Verdicts
) -> list[Pair]:
    """One more partner for each worker that is in doubt, and a sound one if there is any."""
    pairs, met = [], {frozenset((prefill.id, decode.id)) for prefill, decode in first}
    soundest_first = sorted(workers, key=verdicts.is_suspect)
    for worker in filter(verdicts.is_in_doubt, workers):
        for prefill, decode in _pairs_of(worker, soundest_first):
            if (ids := frozenset((prefill.id, decode.id))) not in met:
                met.add(ids)
                pairs.append(_in_fixed_roles(prefill, decode))
                break
    return pairs


def _pairs_of(worker: Worker, workers: Iterable[Worker], role: Role | None = None) -> list[Pair]:
    """Those in which it has this role, or else either."""
    pairs = []
    for partner in partners_of(worker, workers):
        if role is not Role.DECODE and worker.hands_to(partner):
            pairs.append((worker, partner))
        elif role is not Role.PREFILL and partner.hands_to(worker):
            pairs.append((partner, worker))
    return pairs


def _in_fixed_roles(prefill: Worker, decode: Worker) -> Pair:
    return in_role(prefill, Role.PREFILL), in_role(decode, Role.DECODE)
