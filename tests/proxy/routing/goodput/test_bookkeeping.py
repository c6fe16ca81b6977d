"""Whatever happens to requests, workers and targets, the counts add up."""

from random import Random

import msgspec
import pytest

from controlplane.feeds.load import LoadReport
from proxy.request import Timeline
from proxy.routing import sharing
from proxy.routing.bookings import Placement
from proxy.routing.errors import Overloaded, Refusal
from proxy.routing.requests import Share, Siblings, Tier
from proxy.routing.settings import Targets
from tests.proxy.routing.rig import Rig, fresh, replicas, routing_request, worker

TARGETS = [Targets(2, 0.05), Targets(None, 0.05), Targets(1, None), Targets(0.01, 0.002), Targets()]


class Sequence:
    """Goes through the stages of an attempt, one for each call of `step`, or stops early."""

    def __init__(self, rig, placed, random):
        self.rig, self.placed, self.random = rig, placed, random
        self.timeline, self.stage = Timeline(0), 0

    def step(self) -> bool:
        placed, timeline, random = self.placed, self.timeline, self.random
        if not isinstance(placed, Placement):
            self.placed = placed.outcome or placed
            return not isinstance(self.placed, Refusal)
        self.stage += 1
        if self.stage == 1:
            placed.watch(timeline, lambda: random.random() < 0.5)
            (placed.prefill or placed.decode).prefilled(random.choice([None, 0, 5000]))
        elif self.stage == 2:
            if random.random() < 0.1:
                placed.move_decode()
            placed.decode.started()
        elif self.stage < 5:
            timeline.output_events += random.randint(0, 30)
            timeline.last_token = self.rig.time
        else:
            timeline.output_tokens = random.choice([0, timeline.output_events])
            placed.release()
            placed.decode.succeeded()
        return self.stage < 5

    def stop(self):
        self.placed.release() if isinstance(self.placed, Placement) else self.placed.cancel()


def some_request(random, prefixes):
    tokens = random.choice([[], fresh(random.randint(1, 900)), random.choice(prefixes) + fresh(5)])
    return routing_request(
        tokens,
        streamed=random.random() < 0.7,
        max_tokens=random.choice([None, 0, 1, 500, -(10**30), 10**400]),
        share=Share(random.choice(["", "a", "b"]), random.choice([1, 3]), random.choice([*Tier])),
        lora=random.choice(["", "", "x"]),
        aggregated_only=random.random() < 0.1,
        attempts=random.random() < 0.1,
    )


@pytest.mark.parametrize("seed", range(8))
def test_nothing_stays_booked(seed):
    random, rigs = Random(seed), replicas("", max_local_prefill_length=64 * (seed % 2))
    workers = [worker("c1"), worker("g1", dp_ranks=2, cache_tokens=3000), worker("a1")]
    workers += [
        worker(f"a{n}", any_role=True, adapters=("x",)) for n in range(2, 4 + 16 * (seed < 2))
    ]
    for rig in rigs:
        rig.join(*workers)
        rig.router.set_targets({"m": TARGETS[seed % 3]})
    assert churn(rigs, workers, random) > 5
    for rig in rigs:
        rig.join(*workers)
    for rig, other in (rigs, rigs[::-1]):
        packed = msgspec.msgpack.encode(sharing.snapshot(rig.router))
        sharing.apply_report(other.router, "peer", msgspec.msgpack.decode(packed, type=LoadReport))
    for rig in rigs:
        rig.assert_idle()
        for total in (rank.batch.total for rank in rig.router.ranks.values()):
            counts = total.bookings, total.booked_tokens, total.streams, total.planned, total.shared
            assert not any((*counts, total.running, total.kv_tokens, total.prefills, total.backlog))


def churn(rigs, workers, random) -> int:
    """Returns how many requests were placed. None is left."""
    prefixes, live, placed = [fresh(300) for _ in range(3)], [], 0
    for _ in range(150):
        rig, dice = random.choice(rigs), random.random()
        if dice < 0.3:
            try:
                live.append(
                    Sequence(rig, rig.router.place("m", some_request(random, prefixes)), random)
                )
            except Refusal:
                continue
        elif dice < 0.75 and live:
            sequence = live.pop(random.randrange(len(live)))
            if random.random() < 0.05:
                sequence.stop()
            elif sequence.step():
                live.append(sequence)
                placed += sequence.stage == 1
        else:
            random.choice([*_changes(rig, workers, random), *[lambda: _exchange(rigs)] * 6])()
        seconds = random.expovariate(60)
        for rig in rigs:
            rig.advance(seconds)
    for sequence in live:
        sequence.stop()
    return placed


def _changes(rig, workers, random):
    yield lambda: rig.leave(random.choice(workers).id)
    yield from [lambda: rig.join(random.choice(workers))] * 2
    yield lambda: rig.router.set_targets({"m": random.choice(TARGETS)})


def _exchange(rigs):
    rigs[0].report_to(rigs[1])
    rigs[1].report_to(rigs[0])


def full_rig() -> tuple[Rig, Placement]:
    """Its one decode worker has no room for a second answer."""
    rig = Rig("c1", targets=Targets(2, 0.05))
    rig.join(worker("g1", cache_tokens=150))
    running = rig.place()
    running.prefill.prefilled()
    return rig, running


def test_a_new_request_is_refused_when_its_time_is_up_and_a_retry_is_sent_anyway():
    rig, _ = full_rig()
    new, retry = rig.place(), rig.place(attempts=1)
    rig.advance(1.9)
    assert isinstance(new.outcome, Overloaded)
    assert (new.outcome.shortage, retry.outcome) == ("decode", None)
    rig.advance(0.2)
    assert isinstance(retry.outcome, Placement)


def test_once_one_sequence_of_a_request_is_sent_the_others_are_not_refused():
    rig, running = full_rig()
    siblings = Siblings()
    first, second = rig.place(siblings=siblings), rig.place(siblings=siblings)
    running.release()
    rig.advance(10)
    assert (type(first.outcome), second.outcome) == (Placement, None)
    first.outcome.release()
    rig.advance(0.1)
    assert isinstance(second.outcome, Placement)


def test_batch_work_takes_a_spared_worker_if_no_other_can_serve_it():
    rig = Rig("a1", targets=Targets(2, 0.05))
    rig.join(worker("a2", adapters=("x",)))
    rig.serve(fresh(2000), seconds=0.5)
    rig.advance(0.2)
    assert isinstance(rig.place(lora="x", share=Share(tier=Tier.FLEX)), Placement)


def test_a_peer_without_targets_still_counts_against_a_workers_room():
    ours, theirs = replicas("c1")
    for rig in (ours, theirs):
        rig.join(worker("g1", cache_tokens=300))
    ours.router.set_targets({"m": Targets(2, 0.05)})
    running = theirs.send()
    theirs.report_to(ours)
    queued = ours.place()
    assert not isinstance(queued, Placement)
    running.release()
    theirs.report_to(ours)
    ours.advance(0.05)
    assert isinstance(queued.outcome, Placement)


def test_without_targets_one_slow_answer_gets_no_request_refused():
    rig = Rig("a1")
    for seconds in (1, 1, 100):
        placement = rig.send(streamed=False)
        placement.watch(timeline := Timeline(0), lambda: False)
        timeline.output_tokens = 50
        rig.advance(seconds)
        placement.release()
        placement.decode.succeeded()
    assert all(isinstance(rig.send(streamed=False), Placement) for _ in range(50))
