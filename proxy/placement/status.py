"""Routing's state, for status pages and metrics."""

import time

import msgspec

from controlplane.overview.reports import TokenMismatch
from controlplane.workers import Role
from proxy.placement.cache_feeds import CacheFeed, FeedState
from proxy.placement.models import Model
from proxy.routing.breakers import BreakerState
from proxy.routing.ranks import Rank, TrackedWorker
from proxy.routing.router import Router

FAILURES_SHOWN = 900.0  # Seconds. Long enough for someone to be called and to look.


class RankStatus(msgspec.Struct, frozen=True):
    """Loads are totals over all replicas that share theirs."""

    rank: int
    active_requests: int  # A prefill worker's stop counting once they are prefilled.
    active_tokens: int
    backlog_tokens: int  # Sent, and not yet prefilled.
    waiting_tokens: int  # Of the requests that are queued in proxies for this rank.
    block_tokens: int
    cached_blocks: int  # According to the cache feed.
    routed_blocks: int  # Routing history, and credit that the feed has yet to confirm.
    prefill_tokens_per_second: float | None
    # These are known only where the model has targets.
    decoding_requests: int = 0
    kv_tokens: int = 0  # Of those.
    predicted_itl: float | None = None  # The seconds of their step, with no prefill in it.


class WorkerStatus(msgspec.Struct, frozen=True):
    model: str
    role: str
    requests: int  # This replica's bookings, pending transfers included.
    breaker: BreakerState
    last_fault: str | None  # Why the breaker is not closed. It completes "The worker ...".
    feed: FeedState
    feed_age: float | None  # Seconds since the feed last reported a block.
    feed_resets: int
    ranks: list[RankStatus]


class ModelStatus(msgspec.Struct, frozen=True):
    unready_reason: str | None
    tokenizer: str | None  # Its name, once it has loaded.
    tokenizer_error: str | None
    token_mismatch: TokenMismatch | None
    failures_in_a_row: int  # Of its latest requests, if that is recent news.
    last_failure: str | None  # It completes "The ...".


class RoutingStatus(msgspec.Struct, frozen=True):
    policies: dict[Role, str]
    models: dict[str, ModelStatus]
    workers: dict[str, WorkerStatus]  # By id, with those that have left but are still booked.
    queued: int
    peers: list[str]  # Replicas whose load is being counted.
    avoided_pairs: list[tuple[str, str]]  # The ids of a prefill and a decode worker.


def describe(
    router: Router, models: dict[str, Model], feeds: dict[str, CacheFeed], peers: list[str]
) -> RoutingStatus:
    now = time.monotonic()
    _, avoided = router.ledger.breakers.blocked(now)
    return RoutingStatus(
        policies={role: router.settings.of_role(role).name for role in Role},
        models={name: _model(router, model, now) for name, model in models.items()},
        workers={
            worker_id: _worker(router, tracked, feeds.get(worker_id), now)
            for worker_id, tracked in router.workers.items()
            if tracked.present or tracked.bookings
        },
        queued=router.queued,
        peers=peers,
        avoided_pairs=sorted(
            (prefill, decode) for prefill in avoided for decode in avoided[prefill]
        ),
    )


def _model(router: Router, model: Model, now: float) -> ModelStatus:
    model_router, run = router.models[model.name], model.failures
    # A worker that has been replaced since may well have been mended.
    if run and (now - run.ended > FAILURES_SHOWN or run.worker_id not in model_router.workers):
        run = None
    return ModelStatus(
        unready_reason=model_router.serving.unready_reason,
        tokenizer=model.tokenizer_name if model.tokenizer else None,
        tokenizer_error=model.tokenizer_error,
        token_mismatch=model.count_check.mismatch,
        failures_in_a_row=run.count if run else 0,
        last_failure=run.fault if run else None,
    )


def _worker(
    router: Router, tracked: TrackedWorker, feed: CacheFeed | None, now: float
) -> WorkerStatus:
    breaker = router.ledger.breakers.state(tracked.worker.id, now)
    return WorkerStatus(
        model=tracked.worker.model,
        role=tracked.worker.role_name,
        requests=tracked.bookings,
        breaker=breaker,
        last_fault=None if breaker is BreakerState.CLOSED else tracked.last_fault,
        feed=feed.state if feed else FeedState.NONE,
        feed_age=now - feed.changed_at if feed and feed.changed_at else None,
        feed_resets=feed.resets if feed else 0,
        ranks=[_rank(rank) for rank in tracked.ranks[: tracked.rank_count]],
    )


def _rank(rank: Rank) -> RankStatus:
    prefill, cache, batch = rank.prefill, rank.cache, rank.batch
    return RankStatus(
        rank=rank.index,
        active_requests=rank.active_requests,
        active_tokens=rank.active_tokens,
        backlog_tokens=prefill.backlog,
        waiting_tokens=rank.waiting_tokens,
        block_tokens=cache.block_tokens,
        cached_blocks=cache.stored_blocks,
        routed_blocks=cache.unconfirmed_blocks,
        prefill_tokens_per_second=1 / prefill.per_token if prefill.pace.samples else None,
        decoding_requests=batch.total.running,
        kv_tokens=batch.total.kv_tokens,
        predicted_itl=batch.step if batch.costs.knows_steps and batch.total.streams else None,
    )
