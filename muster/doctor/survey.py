"""What the store and the cluster's proxies say, before any worker is asked."""

from contextlib import suppress
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from controlplane.net.serving import control_client
from controlplane.overview.reports import STATE_PATH, TokenMismatch, ask_all
from controlplane.registry import records
from controlplane.registry.names import stored_in
from controlplane.registry.roster import Roster, read_roster
from controlplane.registry.view import names_of
from controlplane.store import StoreError, StoreSettings, connect
from controlplane.workers import State, Worker
from muster.doctor.findings import Finding, Problem, fault, skipped


class NoCluster(Exception):
    """There is nothing to examine. The message says why."""


class RankState(msgspec.Struct, frozen=True):
    block_tokens: int
    routed_blocks: int  # Of prompts that were sent there, and that no KV event has confirmed.


class WorkerState(msgspec.Struct, frozen=True):
    model: str
    feed: str
    ranks: list[RankState]

    @property
    def block_tokens(self) -> int:
        return self.ranks[0].block_tokens

    @property
    def routed_blocks(self) -> int:
        return sum(rank.routed_blocks for rank in self.ranks)


class ModelState(msgspec.Struct, frozen=True):
    tokenizer: str | None = None  # Its name, once it has loaded.
    tokenizer_error: str | None = None
    token_mismatch: TokenMismatch | None = None  # The latest, among its clients' requests.

    @property
    def is_loading(self) -> bool:
        return not (self.tokenizer or self.tokenizer_error)


class RoutingState(msgspec.Struct, frozen=True):
    models: dict[str, ModelState]
    workers: dict[str, WorkerState]


class ProxyState(msgspec.Struct, frozen=True):
    """The part of a proxy's `/state` that the doctor reads, of the cluster's and of its own."""

    routing: RoutingState


@dataclass
class Survey:
    serving: list[Worker] = field(default_factory=list)  # With their models as proxies name them.
    left_out: list[tuple[Worker, Finding]] = field(default_factory=list)  # They get no request.
    models: dict[str, ModelState] = field(default_factory=dict)
    block_tokens: dict[str, int] = field(default_factory=dict)  # As the proxies assume, by id.
    mismatches: dict[str, TokenMismatch] = field(default_factory=dict)
    unread_feeds: set[str] = field(default_factory=set)  # Ids of those that no proxy follows.
    notes: list[str] = field(default_factory=list)


async def survey(store: StoreSettings, secret: str | None, cluster_name: str | None) -> Survey:
    """Raises `NoCluster`."""
    try:
        async with connect(store) as opened:
            roster = await read_roster(opened, cluster_name)
    except StoreError as error:
        raise NoCluster(
            f"No cluster was found, because the store cannot be read: {error}. "
            "Name it with --etcd or --store."
        ) from None
    found = Survey(left_out=_evicted(roster))
    if not (roster.workers or found.left_out):
        raise NoCluster("No worker is registered. Run `muster agent` beside each engine.")
    views = await _ask_proxies(roster, secret)
    if not views:
        found.notes.append("No proxy is registered, so its default settings are assumed.")
    for view in views:
        for name, model in view.models.items():
            if not found.models.get(name, ModelState()).tokenizer:
                found.models[name] = model
            if mismatch := model.token_mismatch:
                found.mismatches[mismatch.worker_id] = mismatch
    for worker in sorted(roster.workers.values(), key=lambda worker: worker.url):
        _add(found, worker, views)
    found.notes += _models_away(roster, found.serving)
    return found


def _models_away(roster: Roster, serving: list[Worker]) -> list[str]:
    served = {name for worker in serving for name in names_of(worker)}
    away = (name for name in stored_in(roster.store_copy.entries) if name not in served)
    return [f"No worker in service has the model {n.model!r}." for n in away if not n.adapter]


async def _ask_proxies(roster: Roster, secret: str | None) -> list[RoutingState]:
    async with control_client(secret) as client:
        responses = await ask_all(client, roster.replicas.values(), STATE_PATH, ProxyState)
    if responses.failures and not responses.given:
        proxy_id, failure = min(responses.failures.items())
        raise NoCluster(f"No proxy says how it is set up. Proxy {proxy_id}: {failure}.")
    return [state.routing for _, state in sorted(responses.given.items())]


def _add(found: Survey, worker: Worker, views: list[RoutingState]) -> None:
    seen = [view.workers[worker.id] for view in views if worker.id in view.workers]
    if worker.state is not State.SERVING:
        found.left_out.append((worker, skipped(f"It is {worker.state}.")))
    elif views and not seen:  # Whoever wrote its record must not get the workers' key from us.
        reason = "No proxy uses it. It has only just joined, or its record is not signed."
        found.left_out.append((worker, skipped(reason)))
    elif seen:
        found.block_tokens[worker.id] = seen[0].block_tokens
        if worker.feed_url and all(each.feed == "none" for each in seen):
            found.unread_feeds.add(worker.id)
            worker = replace(worker, feed_url=None)  # Polling for a reader can stall an engine.
        found.serving.append(replace(worker, model=seen[0].model))
    else:
        found.serving.append(worker)


def _evicted(roster: Roster) -> list[tuple[Worker, Finding]]:
    """The latest worker that was thrown out at each address, unless another has taken its place."""
    by_url = {}
    for eviction in sorted(roster.evictions.values(), key=lambda eviction: eviction.time):
        with suppress(records.Malformed):
            worker = records.decode_worker(eviction.key, eviction.record.encode())
            if roster.worker_at(worker.url) is None:
                finding = fault(Problem.DOWN, f"It was evicted: {eviction.reason}.")
                by_url[worker.url] = worker, finding
    return list(by_url.values())
