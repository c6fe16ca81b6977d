"""What the workers' records show of the models: their names, and why some workers do not pair."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

import msgspec

from controlplane.registry.view import ServedName, names_of
from controlplane.workers import State, Worker


class NameRow(msgspec.Struct, frozen=True, kw_only=True):
    """A model's name, or one of its adapters."""

    name: str  # As `muster forget` takes it, which for an adapter is `model:adapter`.
    kind: str  # `model`, `alias` or `adapter`.
    workers: int  # Those that list it. With none, it is only remembered.


def name_rows(workers: Collection[Worker], remembered: Iterable[ServedName]) -> list[NameRow]:
    counts = dict.fromkeys(remembered, 0)
    for worker in workers:
        for name in set(names_of(worker)):
            counts[name] = counts.get(name, 0) + 1
    aliases = {alias for w in workers for alias in w.aliases} - {w.model for w in workers}
    return [
        NameRow(
            name=str(name),
            kind="adapter" if name.adapter else "alias" if name.model in aliases else "model",
            workers=count,
        )
        for name, count in sorted(counts.items())
    ]


def worker_troubles(workers: Collection[Worker]) -> Iterator[tuple[str, str]]:
    """Pairs of a worker's id and a clause."""
    serving = [worker for worker in workers if worker.state is State.SERVING]
    has_several = len({worker.model for worker in serving} - {""}) > 1
    for worker in serving:
        if has_several and not worker.model:
            yield worker.id, "the record names no model, so it gets the requests of every one"
        if failure := worker.any_role_failure:
            yield worker.id, f"offered for any role, but gets only whole requests ({failure})"
        if worker.omitted_names:
            yield worker.id, "some aliases or adapters do not fit the record, and get no requests"
    yield from _unpaired(serving)


def _unpaired(serving: list[Worker]) -> Iterator[tuple[str, str]]:
    """Those that cannot pair with any of their model's workers of the other role."""
    alike: dict[object, list[Worker]] = defaultdict(list)  # So that the work is not quadratic.
    for w in serving:
        if w.hands_off:
            alike[w.roles, w.model, w.aliases, w.engine, w.pairing, *w.kv_traits.items()].append(w)
    # Two of each kind, since workers of any role are partners of their own kind.
    samples = [worker for group in alike.values() for worker in group[:2]]
    for group in alike.values():
        ours = group[0]
        others = [w for w in samples if ours.complements(w) and _serve_one_model(ours, w)]
        if others and not any(map(ours.pairs_with, others)):
            why = f"no {others[0].title} can be its partner ({_differences(ours, others[0])})"
            yield from ((worker.id, why) for worker in group)


def _serve_one_model(one: Worker, other: Worker) -> bool:
    return one.model in ("", other.model, *other.aliases) or other.model in ("", *one.aliases)


def _differences(ours: Worker, other: Worker) -> str:
    here, there = ({"engine": w.engine, "pairing": w.pairing} | w.kv_traits for w in (ours, other))
    return "; ".join(
        f"{name} is '{value}' here and '{there[name]}' on {other.id}"
        for name, value in here.items()
        if there.get(name, value) != value
    )
