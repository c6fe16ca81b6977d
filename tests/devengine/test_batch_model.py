"""The model of continuous batching, in virtual time."""

import random

import pytest

from devengine.core.batching import Batch, Job, StepCosts

# The digits of a step's seconds spell its tokens and its context.
COSTS = StepCosts(1_000_000, 1000, 1, 0, chunk_tokens=100)


def step(batch):
    seconds = batch.begin_step()
    return divmod(seconds - COSTS.step_seconds, 1000), batch.end_step()


def batch_of(*jobs, kv_tokens=900, **options):
    batch = Batch(COSTS, kv_tokens, **options)
    for job in jobs:
        batch.add(job)
    return batch


def test_prompts_get_the_budget_that_decodes_leave_in_order_of_arrival():
    first, second, third = Job(30), Job(200), Job(10)
    batch = batch_of(first, second, third)
    assert step(batch) == ((100, 100), [first])
    assert step(batch) == ((100, 31 + 169), [first])
    assert step(batch) == ((1 + 31 + 10, 32 + 200 + 10), [first, second, third])
    assert step(batch) == ((3, 33 + 201 + 11), [first, second, third])


def test_cached_and_transferred_tokens_are_attended_to_and_not_computed():
    hit, transferred = Job(300), Job(400, computed=400)
    batch = batch_of(hit, transferred, cached=lambda job: 256)
    assert step(batch) == ((44 + 1, 700), [hit, transferred])


def test_the_newest_is_preempted_and_computed_again_before_later_arrivals():
    old, new, later = Job(40), Job(40), Job(20)
    batch = batch_of(old, new, later, kv_tokens=82)
    assert [step(batch)[1] for _ in range(3)] == [[old, new], [old, new], [old]]
    assert (list(batch.waiting), batch.preemptions) == ([new, later], 1)
    batch.remove(old)
    assert step(batch) == ((42 + 20, 62), [new, later])
    assert new.generated == 3


def test_pinned_kv_keeps_a_job_waiting():
    batch = batch_of(Job(50), kv_tokens=80)
    batch.kv_pinned = 40
    assert batch.begin_step() is None
    batch.kv_pinned = 30
    assert step(batch)[0] == (50, 50)


@pytest.mark.parametrize("seed", range(30))
def test_any_traffic_stays_within_the_limits_and_is_served_in_order(seed):
    dice = random.Random(seed)
    costs = StepCosts(0, 1, 0, 0, chunk_tokens=dice.choice([1, 7, 64]))
    asked, arrivals, lengths = [], [], {}
    batch = Batch(costs, 150, dice.choice([1, 3, 256]), lambda job: asked.append(job) or 8)

    def disturb():
        if dice.random() < 0.2:
            prompt = dice.randint(1, 160)
            arrivals.append(job := Job(prompt, dice.choice([0, prompt])))
            lengths[job] = dice.randint(1, 60)
            batch.add(job)
        if lengths and dice.random() < 0.03:
            batch.remove(job := dice.choice(list(lengths)))
            del lengths[job]

    for turn in range(100_000):
        busy = turn < 300
        batch.kv_pinned = dice.choice([0, 0, 0, 40]) if busy else 0
        tokens = batch.begin_step()
        assert [*batch.running, *batch.waiting] == list(lengths)
        assert batch.kv_used == sum(job.tokens for job in batch.running)
        assert len(batch.running) <= batch.max_sequences
        if len(batch.running) > 1 or batch.kv_pinned:
            assert batch.kv_used + batch.kv_pinned <= batch.kv_tokens
        assert tokens <= costs.chunk_tokens if batch.running else tokens is None
        assert tokens or batch.kv_pinned or not lengths
        if busy:
            disturb()
        elif not lengths:
            break
        for job in batch.end_step() if tokens else ():
            if job.generated == lengths[job]:
                batch.remove(job)
                del lengths[job]
    assert not lengths
    assert asked == [job for job in arrivals if job.started]
