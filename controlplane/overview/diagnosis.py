"""What is wrong with a cluster, in words."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from controlplane.overview import models
from controlplane.overview.reports import ModelReport, ReplicaReport, WorkerReport
from controlplane.registry.roster import Roster
from controlplane.store import StoreDenied, StoreError, StoreFull
from controlplane.workers import State

MAX_NAMED = 3  # A fault of a thousand workers is still one line.
KEEPS_FAILING = 3  # Requests in a row. Each has had its retries, so this is no accident.

Faults = Mapping[str, str | None]  # Why each proxy is not ready, by its id.


def obstacles(roster: Roster, faults: Faults) -> list[str]:
    """Why a cluster with no ready proxy cannot serve."""
    found = []
    if not roster.workers:
        found.append("No worker is registered. Run `muster agent` beside each engine.")
    if not faults:
        found.append("No proxy is registered. Run `muster proxy`.")
    found += _unready_proxies(faults)
    if idle := [w.id for w in roster.workers.values() if w.state is not State.SERVING]:
        found.append(f"{_listed('Worker', idle)}: drained. `muster undrain` brings one back.")
    return found


def warnings(
    roster: Roster,
    reports: Mapping[str, ReplicaReport],
    faults: Faults,
    write_error: StoreError | None,
) -> Iterator[str]:
    """What makes a cluster slower or more fragile, whether or not it serves."""
    if write_error:
        yield _failing_writes(write_error)
    yield from _monitor_troubles(roster, write_error)
    yield from _unready_proxies(faults)
    yield from _grouped(
        "Proxy",
        (
            (replica_id, trouble)
            for replica_id, report in reports.items()
            for trouble in _proxy_troubles(report, write_error)
        ),
    )
    yield from _failing_models(reports.values())
    yield from _grouped("Worker", models.worker_troubles(roster.workers.values()))
    yield from sorted({line for one in reports.values() for line in _model_troubles(one, roster)})
    yield from _grouped(
        "Worker",
        (
            (worker_id, trouble)
            for report in reports.values()
            for worker_id, worker in report.routing.workers.items()
            if worker_id in roster.workers
            for trouble in _worker_troubles(worker)
        ),
    )
    if pairs := {" to ".join(p) for one in reports.values() for p in one.routing.avoided_pairs}:
        yield f"{_listed('Hand-off', pairs)}: avoided, because transfers keep failing."


def _failing_writes(error: StoreError) -> str:
    effect = "no worker or proxy can join, and no worker can be drained"
    if isinstance(error, StoreFull):
        advice = 'See "A full store" in docs/registry.md.'
        return f"Writes fail because the store is full, so {effect} ({error}). {advice}"
    if isinstance(error, StoreDenied):
        return f"Writes fail for this login to the store. With the same login, {effect} ({error})."
    return f"Writes to the store fail, so {effect} ({error})."


def _monitor_troubles(roster: Roster, write_error: StoreError | None) -> Iterator[str]:
    for monitor in sorted(roster.monitor_troubles.values(), key=lambda monitor: monitor.url):
        yield (
            f"Monitor {monitor.url}: {monitor.trouble}. "
            f"Check the network from there to {', '.join(monitor.workers)}."
        )
    if roster.leader is not None:
        return
    if roster.monitor_troubles:
        yield "No monitor leads. Workers are evicted only when proxies also find them dead."
    elif isinstance(write_error, StoreFull):
        yield "No monitor leads, and none can until the store takes writes."
    else:
        yield "No monitor leads, so workers that hang are not evicted. Run `muster monitor`."


def _proxy_troubles(report: ReplicaReport, write_error: StoreError | None) -> Iterator[str]:
    said = f" ({report.store_error})" if report.store_error else ""
    if report.stale_seconds:
        yield f"the store is out of reach, so membership may be stale{said}"
    elif said and not write_error:  # It may have another login than ours.
        yield f"its writes to the store fail{said}"
    yield from report.troubles


def _unready_proxies(faults: Faults) -> list[str]:
    return _grouped("Proxy", ((proxy_id, why) for proxy_id, why in faults.items() if why))


def _failing_models(reports: Iterable[ReplicaReport]) -> Iterator[str]:
    """A balancer spreads the requests, so the replicas' failures are added up."""
    failing: defaultdict[str, list[ModelReport]] = defaultdict(list)
    for report in reports:
        for name, model in report.routing.models.items():
            if model.failures_in_a_row and not model.unready_reason:
                failing[name].append(model)
    for name, runs in sorted(failing.items()):
        if (count := sum(run.failures_in_a_row for run in runs)) >= KEEPS_FAILING:
            yield (
                f"Requests{f' for model {name}' if name else ''} keep failing, although the "
                f"workers look ready. {count} have failed in a row, and in the last the "
                f"{runs[0].last_failure}. `muster doctor` may say why."
            )


def _model_troubles(report: ReplicaReport, roster: Roster) -> Iterator[str]:
    names = {name for w in roster.workers.values() for name in (w.model, *w.aliases)}
    for name in report.routing.models.keys() & names:
        model = report.routing.models[name]
        if model.unready_reason and not report.unready_reason:
            yield f"Not served: {model.unready_reason}."
        subject = f"Model {name}" if name else "The model"
        engines = {w.engine for w in roster.workers.values() if name in (w.model, *w.aliases)}
        effect = (
            "workers are asked to tokenize, which costs each request a round trip"
            if all(engine.can.tokenize for engine in engines)
            else "routing cannot use cache feeds"
        )
        if model.tokenizer_error:
            yield (
                f"{subject} has no tokenizer, so {effect}. "
                f"Give proxies or agents --tokenizer. ({model.tokenizer_error})"
            )
        if differs := model.token_mismatch:
            flags = "--chat-template, and its --tokenizer" if differs.is_chat else "--tokenizer"
            yield (
                f"{subject}: token counts do not match, so {effect}. Worker {differs.worker_id} "
                f"counted {differs.engine_tokens} tokens in a prompt, and a proxy "
                f"{differs.our_tokens}. Give the agent the engine's {flags}."
            )


def _worker_troubles(worker: WorkerReport) -> Iterator[str]:
    if worker.breaker != "closed":
        last = f" (last time, it {worker.last_fault})" if worker.last_fault else ""
        yield f"avoided, because requests keep failing there{last}"
    if worker.feed == "down":
        yield "the cache feed is down, so routing relies on its own history"
    if worker.feed == "silent" and any(rank.routed_blocks for rank in worker.ranks):
        yield "requests were served but the cache feed is silent. Turn on the engine's KV events"


def _grouped(noun: str, troubles: Iterable[tuple[str, str]]) -> list[str]:
    """One sentence for each trouble, from pairs of an id and its trouble."""
    affected: defaultdict[str, set[str]] = defaultdict(set)
    for name, trouble in troubles:
        affected[trouble].add(name)
    return [f"{_listed(noun, names)}: {trouble}." for trouble, names in sorted(affected.items())]


def _listed(noun: str, names: Iterable[str]) -> str:
    first, *others = sorted(names)
    if not others:
        return f"{noun} {first}"
    plural = "Proxies" if noun == "Proxy" else f"{noun}s"
    unnamed = len(others) + 1 - MAX_NAMED
    more = f" and {unnamed} more" if unnamed > 0 else ""
    return f"{plural} {', '.join([first, *others][:MAX_NAMED])}{more}"
