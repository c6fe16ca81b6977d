"""What a peer has routed counts in full, although it is not indexed until it is needed."""

from random import Random

import msgspec
import pytest

from controlplane.feeds.cache import RankChanges, pack_keys
from controlplane.feeds.load import LoadReport
from proxy.routing import sharing
from proxy.routing.prefix_index import BLOCKS_PER_SESSION, MAX_PENDING_CHAINS, session_key
from tests.proxy.routing.rig import (
    BLOCK,
    first,
    fresh,
    keys_of,
    replicas,
    routing_request,
    worker,
)


def with_feeds(names="a0"):
    rigs = replicas(names)
    for name in names.split():
        tokens = fresh(BLOCK)
        for rig in rigs:
            rig.store(name, tokens)
    return rigs


def hit(rig, tokens):
    return rig.rank("a0").cache.hit(routing_request([*tokens, 0]).prompt)


@pytest.mark.parametrize("seed", range(20))
def test_hits_are_exact_however_routing_and_confirmation_interleave(seed):
    random, (ours, theirs) = Random(seed), with_feeds()
    prompts, known = [[]], set()
    for _ in range(40):
        earlier = random.choice(prompts)
        prefix = earlier[: random.randint(0, len(earlier) // BLOCK) * BLOCK]
        step = random.choice(["route", "route", "confirm", "ask"])
        if step == "route":
            prompts.append(random.choice([prefix, earlier]) + fresh(random.randint(1, 30) * BLOCK))
            theirs.serve([*prompts[-1], 0])
            theirs.report_to(ours)
            known.update(keys_of(prompts[-1]))
        elif step == "confirm":  # Replicas do not hear of it at the same time.
            random.choice([ours, theirs]).store("a0", prefix)
        else:
            assert hit(ours, prefix + fresh(2 * BLOCK)) == len(prefix)
    for prompt in prompts:
        ours.store("a0", prompt)
    assert ours.rank("a0").cache.unconfirmed_blocks == 0
    ours.tell("a0", RankChanges(0, removed=pack_keys(known)))
    assert not any(hit(ours, prompt) for prompt in prompts)
    assert not any(ours.router._prefixes.likely_holders(keys_of(each)) for each in prompts)


def test_a_large_cluster_finds_the_rank_and_forgets_it_when_it_leaves():
    ours, theirs = with_feeds(" ".join(f"a{number}" for number in range(60)))
    prompts = [fresh(100 * BLOCK + 1) for _ in range(6)]
    homes = [first(theirs.serve(prompt)) for prompt in prompts]
    theirs.report_to(ours)
    assert [first(ours.serve(prompt)) for prompt in prompts[:3]] == homes[:3]
    for home in set(homes):
        ours.leave(home)
    assert not any(ours.router._prefixes.likely_holders(keys_of(each)) for each in prompts)


def test_a_rank_is_suggested_although_another_has_confirmed_the_start_of_its_prompt():
    (ours, theirs), tokens = with_feeds("a0 a1"), fresh(200 * BLOCK)
    ours.store("a1", tokens[: 100 * BLOCK])
    theirs.serve([*tokens, 0], avoid={"a1"})
    theirs.report_to(ours)
    next_turn = tokens[:-5] + fresh(10 * BLOCK)
    assert ours.rank("a0") in ours.router._prefixes.likely_holders(keys_of(next_turn))


def test_a_session_counts_at_once_and_outlasts_the_confirmation():
    (ours, theirs), tokens, session = with_feeds(), fresh(20 * BLOCK), session_key(b"mine")
    theirs.serve([*tokens, 0], session=session)
    theirs.report_to(ours)
    unreadable, cache = routing_request().prompt, ours.rank("a0").cache
    unreadable.session = session
    assert cache.likely_hit(unreadable)
    ours.store("a0", tokens)
    assert cache.likely_hit(unreadable)
    late, _ = with_feeds()
    sharing.apply_report(late.router, "peer", sharing.snapshot(ours.router))
    assert late.rank("a0").cache.likely_hit(unreadable)


def test_sessions_are_forgotten_unless_they_return():
    ours, theirs = replicas("a0")
    ours.join(worker("a0", cache_tokens=10 * BLOCKS_PER_SESSION * BLOCK))
    idle, busy, *others = (session_key(b"%d" % number) for number in range(50))
    for session in [idle, *(each for other in others for each in (busy, other))]:
        theirs.serve(session=session)
        theirs.report_to(ours)
    known, index = ours.rank("a0").cache.sessions(), ours.router._prefixes
    assert busy in known
    assert 10 <= len(known) <= 22
    assert {each for each in (idle, busy, *others) if index.likely_holders([each])} == known


@pytest.mark.parametrize("cache_blocks", [50, 10 * MAX_PENDING_CHAINS])
def test_prompts_that_are_never_confirmed_expire(cache_blocks):
    (ours, theirs), oldest = with_feeds(), fresh(8 * BLOCK)
    ours.join(worker("a0", cache_tokens=cache_blocks * BLOCK))
    for tokens in [oldest, *(fresh(8 * BLOCK) for _ in range(cache_blocks // 3))]:
        theirs.serve([*tokens, 0])
        theirs.report_to(ours)
    assert ours.rank("a0").cache.unconfirmed_blocks < 2.5 * cache_blocks
    assert (hit(ours, oldest), hit(ours, tokens)) == (0, 8 * BLOCK)


def test_a_late_replica_is_told_and_a_cleared_cache_forgets():
    (ours, theirs), (late, _), tokens = with_feeds(), with_feeds(), fresh(20 * BLOCK)
    theirs.serve([*tokens, 0])
    theirs.report_to(ours)
    sharing.apply_report(late.router, "peer", sharing.snapshot(ours.router))
    ours.tell("a0", RankChanges(0, cleared=True))
    assert (hit(late, tokens), hit(ours, tokens)) == (20 * BLOCK, 0)


def test_the_first_release_does_not_say_that_keys_are_in_order():
    (ours, _), tokens = with_feeds(), fresh(20 * BLOCK)
    ours.store("a0", tokens[: 5 * BLOCK])
    report = {"revision": 1, "routed": [["a0", 0, pack_keys(keys_of(tokens))]]}
    sharing.apply_report(ours.router, "peer", msgspec.convert(report, LoadReport))
    assert (hit(ours, tokens), ours.rank("a0").cache.unconfirmed_blocks) == (20 * BLOCK, 15)
