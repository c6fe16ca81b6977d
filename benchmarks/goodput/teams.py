"""Several teams on one cluster: batch work beside chats, a noisy neighbour, and weights."""

from collections.abc import Callable, Iterator
from functools import partial
from statistics import fmean

from benchmarks.goodput import workloads
from benchmarks.goodput.capacity import capacity
from benchmarks.goodput.outcomes import FILLING, Outcome
from benchmarks.goodput.report import at_least, within
from benchmarks.goodput.workloads import MIXES, Workload
from proxy.routing.requests import Share
from proxy.routing.tuning import OUTPUT_WEIGHT

Runner = Callable[[Workload], Outcome]
Row = tuple[str, ...]

SECONDS = 60.0
# Enough for the documents, which take 650 s of one worker's time, beside the chats.
BATCH_SECONDS = 280.0

chats = partial(workloads.generated, "chats", [MIXES["balanced"]], seconds=SECONDS)
questions = partial(workloads.about_documents, seconds=SECONDS)


def rows(run: Runner, rehearse: Runner) -> Iterator[Row]:
    """Capacity is found with `rehearse`, which is the simulation, and the rest with `run`."""
    full = capacity(lambda load: rehearse(chats(load)).attainment, start=0.9, halvings=1)
    yield "Capacity for chats", "", f"{full:.2f}", ""
    yield from batch_work(run, full)
    yield from noisy_neighbour(run, full)
    yield from weights(run)


def batch_work(run: Runner, full: float) -> Iterator[Row]:
    chat = chats(full / 2, seconds=BATCH_SECONDS).of(Share("chat"))
    outcome = run(chat.beside(workloads.documents(chat, at=10.0)))
    documents = outcome.of("batch").results
    last = max(each.sent + each.ttft for each in documents) / outcome.workload.seconds
    # Only while there are documents, or the easy time after them would flatter the share.
    meanwhile = [r for r in outcome.of("chat").results if r.sent < last * outcome.workload.seconds]
    yield at_least("Chats good beside 500 documents", fmean(map(outcome.is_good, meanwhile)), 0.95)
    yield at_least("Documents answered", fmean(r.itl < float("inf") for r in documents), 1)


def noisy_neighbour(run: Runner, full: float) -> Iterator[Row]:
    modest, noisy = chats(full / 3).of(Share("modest")), chats(2 * full, seed=1).of(Share("noisy"))
    outcome = run(modest.beside(noisy))
    full_rate = len(outcome.settled) / ((1 - FILLING) * outcome.workload.seconds) / (2 + 1 / 3)
    yield at_least(
        "Good of the tenant that asks for a third", outcome.of("modest").attainment, 0.95
    )
    yield at_least("Goodput of both over the full rate", outcome.goodput / full_rate, 0.9)


def weights(run: Runner) -> Iterator[Row]:
    """Each tenant alone asks for more than the cluster can do."""
    heavy, light = questions(1.2), questions(1.2, seed=1)
    outcome = run(heavy.of(Share("heavy", 3)).beside(light.of(Share("light", 1))))
    ratio = _served(outcome.of("heavy")) / _served(outcome.of("light"))
    yield within("Shares at weights of 3 and 1", ratio, 2.7, 3.3)
    lost = run(heavy.beside(light)).hit_rate - outcome.hit_rate
    yield within("Points of cache hits lost to tenants", 100 * lost, -3, 3)


def _served(outcome: Outcome) -> float:
    answered = (each for each in outcome.settled if each.refused_after is None)
    return sum(r.request.tokens - r.cached + OUTPUT_WEIGHT * r.request.output for r in answered)
