"""A session's name, as a hint for prompts that could not be tokenized."""

from collections import Counter

import pytest

from controlplane.tokens.blocks import pack_tokens
from proxy.routing.prefix_index import session_key
from proxy.routing.requests import Prompt, RoutingRequest
from tests.proxy.routing.rig import Rig, first, fresh, replicas

POLICIES = ["predictive", "kv_cache_aware", "cache_aware"]


def place(rig, name: str, text=None):
    """By default the text has nothing in common with any other."""
    text = text or fresh(320)
    prompt = Prompt(len(text), pack_tokens(text), exact=False)
    prompt.session = session_key(name.encode())
    return rig.router.place("m", RoutingRequest({}, prompt=prompt, session=prompt.session))


def serve(rig, name: str, text=None) -> tuple[str, str]:
    placement = place(rig, name, text)
    rig.finish(placement)
    return first(placement), placement.decode.worker.id


@pytest.mark.parametrize("workers", [3, 100])
@pytest.mark.parametrize("policy", POLICIES)
def test_sessions_spread_and_each_keeps_both_of_its_workers_on_either_replica(policy, workers):
    one, other = replicas(" ".join(f"c{n} g{n}" for n in range(workers)), policy=policy)
    homes = {name: serve(one, name) for name in "abc"}
    assert len(set(homes.values())) == 3
    one.report_to(other)
    for name in "ccbab":
        assert serve(one, name) == serve(other, name) == homes[name]


@pytest.mark.parametrize("policy", POLICIES)
def test_a_rank_that_has_seen_the_text_beats_one_that_has_seen_the_name(policy):
    rig, text = Rig("a1 a2", policy), fresh(320)
    by_name, by_text = serve(rig, "mine"), serve(rig, "another", text)
    assert by_name != by_text == serve(rig, "mine", text + fresh(16))


def test_a_hint_is_not_reported_as_a_predicted_hit():
    rig = Rig("a1 a2")
    serve(rig, "mine")
    assert place(rig, "mine").decode.predicted_hit == 0


@pytest.mark.parametrize("policy", POLICIES)
def test_one_name_for_all_requests_does_not_overload_a_worker(policy):
    rig = Rig("a1 a2 a3 a4", policy)
    loads = Counter(first(place(rig, "everyone")) for _ in range(600))
    assert len(loads) == 4
    assert max(loads.values()) < 200


def test_a_session_whose_worker_has_left_settles_on_another():
    rig = Rig("a1 a2 a3")
    rig.leave(serve(rig, "mine")[0])
    assert len({serve(rig, "mine") for _ in range(4)}) == 1
