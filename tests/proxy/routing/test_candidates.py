from collections import Counter

import pytest

from controlplane.capabilities import Engine
from controlplane.workers import State
from proxy.routing.errors import NotReady, Unservable
from proxy.routing.settings import MinimalInstances, PolicyName
from tests.proxy.routing.rig import Rig, first, worker


def test_only_workers_of_one_model_engine_and_pairing_are_paired():
    rig = Rig(policy="round_robin")
    kinds = [{}, {"engine": Engine.VLLM}, {"pairing": "tp2"}, {"model": "other"}]
    rig.join(*(worker(f"{role}{n}", **kind) for role in "cg" for n, kind in enumerate(kinds)))
    rig.join(worker("c-unpaired", engine=Engine.SGLANG))
    pairs = {(first(p), p.decode.worker.id) for p in (rig.serve() for _ in range(12))}
    assert pairs == {("c0", "g0"), ("c1", "g1"), ("c2", "g2")}


@pytest.mark.parametrize(
    ("workers", "reason"),
    [
        ([worker("c0")], "model m has no generation worker"),
        ([worker("g0")], "model m has no context worker"),
        ([worker("c0"), worker("g0", pairing="x")], "can exchange KV blocks"),
        ([worker("a0", state=State.DRAINING)], "no worker in service"),
        ([], "model m has no worker"),
    ],
)
def test_an_incomplete_model_says_what_it_lacks_and_books_nothing(workers, reason):
    rig = Rig()
    rig.join(*workers)
    with pytest.raises(NotReady, match=reason):
        rig.place()
    rig.assert_idle()


def test_minimal_instances_count_workers_and_not_ranks():
    rig = Rig("g0", minimal_instances=MinimalInstances(context=2))
    rig.join(worker("c0", dp_ranks=4))
    with pytest.raises(NotReady, match="1 of the 2 context workers"):
        rig.place()
    rig.join(worker("c1"))
    assert rig.serve().prefill


def test_aggregated_workers_serve_beside_pairs_and_on_when_a_role_empties():
    rig = Rig("c0 g0 a0", "round_robin")
    assert {first(rig.serve()) for _ in range(2)} == {"c0", "a0"}
    rig.leave("g0")
    assert {first(rig.serve()) for _ in range(2)} == {"a0"}


def test_a_request_can_insist_on_an_engine_or_an_aggregated_worker():
    rig = Rig("c0 g0")
    rig.join(worker("a0", engine=Engine.SGLANG))
    assert {first(rig.serve(aggregated_only=True)) for _ in range(3)} == {"a0"}
    assert {first(rig.serve(engines=frozenset({Engine.TRTLLM}))) for _ in range(3)} == {"c0"}
    with pytest.raises(Unservable, match="vllm"):
        rig.place(engines=frozenset({Engine.VLLM}))


def test_a_worker_that_names_no_model_serves_every_model():
    rig = Rig()
    rig.join(worker("g0", model=""), worker("c0"), worker("c1", model="other"))
    assert (first(rig.serve()), first(rig.serve(model="other"))) == ("c0", "c1")


def test_each_rank_is_routed_to_by_itself():
    rig = Rig("g0", "round_robin")
    rig.join(worker("c0", dp_ranks=3))
    placements = [rig.serve() for _ in range(6)]
    assert Counter(placement.prefill.rank for placement in placements) == {0: 2, 1: 2, 2: 2}
    assert placements[0].decode.rank is None


@pytest.mark.parametrize("policy", PolicyName)
def test_draining_and_avoided_workers_get_nothing_while_another_is_left(policy):
    rig = Rig("a0 a1 a2", policy)
    rig.join(worker("a0", state=State.DRAINING))
    assert {first(rig.serve(avoid={"a1"})) for _ in range(8)} == {"a2"}
    assert first(rig.serve(avoid={"a1", "a2"})) in {"a1", "a2"}


def test_counts_survive_a_changed_record_and_a_return_under_the_same_id():
    rig = Rig("a0")
    held = [rig.place() for _ in range(20)]
    rig.join(worker("a0", labels={"zone": "b"}))
    rig.leave("a0")
    rig.join(worker("a0"))
    assert rig.router.workers["a0"].bookings == rig.rank("a0").active_requests == 20
    for placement in held * 2:
        placement.release()
    rig.assert_idle()


def test_decode_moves_only_to_a_worker_that_has_not_failed():
    rig, avoid = Rig("c0 g0 g1"), set()
    placement = rig.place(avoid=avoid)
    avoid.add(placement.decode.worker.id)
    assert placement.move_decode()
    assert placement.decode.worker.id not in avoid
    avoid.add(placement.decode.worker.id)
    assert not placement.move_decode()
    placement.release()
    rig.assert_idle()
