"""What a request requires of both its workers: a name, an adapter, room, and a working pair."""

from random import Random

import pytest

from controlplane.workers import Role
from proxy.routing.errors import NotReady
from proxy.routing.requests import FailedHandoff
from proxy.routing.settings import PolicyName
from tests.proxy.routing.rig import Rig, first, fresh, routing_request, worker


def route(placement) -> tuple[str, str]:
    return first(placement), placement.decode.worker.id


def routes(rig, tokens=100, **needs) -> set[tuple[str, str]]:
    return {route(rig.serve(fresh(tokens), **needs)) for _ in range(12)}


def sized(**lengths):
    return [worker(name, max_model_len=length) for name, length in lengths.items()]


@pytest.mark.parametrize("policy", PolicyName)
def test_both_legs_have_the_name_the_adapter_and_the_room(policy):
    rig = Rig(policy=policy)
    special = {"aliases": ("x",), "adapters": ("sql",), "max_model_len": 2048}
    rig.join(*sized(c0=256, g0=256, a0=256), worker("c1", **special), worker("g1", **special))
    for needs in ({"name": "x"}, {"lora": "sql"}, {"tokens": 1000}, {"max_tokens": 157}):
        assert routes(rig, **needs) == {("c1", "g1")}
    rig.assert_idle()


def test_a_request_that_just_fits_may_go_anywhere():
    rig = Rig(policy="round_robin")
    rig.join(*sized(a0=256, a1=2048))
    assert routes(rig, max_tokens=156) == {("a0", "a0"), ("a1", "a1")}


def test_equal_workers_are_not_narrowed():
    serving = Rig("c0 g0").router.for_model("m").serving
    assert serving.fit_for(routing_request(fresh(9999), name="m")) is serving
    assert not serving.lengths_differ


def test_an_adapter_on_one_leg_only_is_not_ready_and_says_so():
    rig = Rig()
    rig.join(worker("c0", adapters=("sql",)), worker("g0"))
    with pytest.raises(NotReady, match="m:sql has no generation worker"):
        rig.place(lora="sql")


def test_a_queued_request_is_refused_when_its_adapter_goes():
    rig = Rig("a0")
    rig.join(worker("a1", adapters=("sql",)))
    rig.teach("a1")
    rig.send(fresh(5000), lora="sql")
    queued = rig.place(lora="sql")
    rig.join(worker("a1"))
    assert isinstance(queued.outcome, NotReady)


def test_a_decode_worker_serves_alone_only_with_the_adapter():
    rig, tokens = Rig(max_local_prefill_length=100), fresh(200)
    rig.join(worker("c0", adapters=("sql",)), worker("g0"), worker("g1", adapters=("sql",)))
    rig.store("g0", tokens)
    assert route(rig.serve(tokens)) == ("g0", "g0")
    assert route(rig.serve(tokens, lora="sql")) == ("c0", "g1")


def test_another_decode_worker_is_never_one_without_the_adapter():
    rig = Rig("g1")
    rig.join(worker("c0", adapters=("sql",)), worker("g0", adapters=("sql",)))
    assert not rig.send(lora="sql", avoid={"g0"}).move_decode()


def test_requests_for_an_adapter_starve_no_worker_of_its_turn():
    rig = Rig("a1 a2", policy="round_robin")
    rig.join(worker("a0", adapters=("sql",)))
    assert {first(rig.serve(lora="sql") and rig.serve()) for _ in range(3)} == {"a0", "a1", "a2"}


def test_what_fits_nowhere_goes_to_the_longest():
    rig = Rig(policy="round_robin")
    rig.join(*sized(c0=256, c1=512, g0=256, g1=4096, a0=1024))
    assert routes(rig, tokens=2000) == {("c1", "g1")}
    assert rig.router.for_model("m").serving.longest_request("", "") == 1024


def test_only_workers_with_the_same_weights_pair_and_an_old_record_pairs_with_both():
    rig = Rig(policy="random")
    old, new = ({"kv_traits": {"weights": folder}} for folder in ("/v1", "/v2"))
    rig.join(worker("c0", **old), worker("g0", **new))
    with pytest.raises(NotReady, match="can exchange"):
        rig.place()
    rig.join(worker("c1", **new), worker("g1"))
    assert routes(rig) | routes(rig) == {("c0", "g1"), ("c1", "g0"), ("c1", "g1")}


def test_a_pair_that_failed_is_avoided_before_its_workers():
    rig = Rig("c0 c1 g0 g1", policy="random")
    once = (FailedHandoff("c0", "g1", "g1"),)
    assert routes(rig, failed_handoffs=once) == {("c0", "g0"), ("c1", "g0")}
    twice = (*once, FailedHandoff("c1", "g0", "g0"))
    assert routes(rig, failed_handoffs=twice) == {("c0", "g0"), ("c1", "g1")}
    assert routes(Rig("c0 g1"), failed_handoffs=once) == {("c0", "g1")}


@pytest.mark.parametrize("seed", range(5))
def test_a_request_gets_a_route_that_suits_it_whenever_there_is_one(seed):
    random, rig = Random(seed), Rig(policy="random")
    for _ in range(150):
        name = random.choice("cga") + random.choice("01")
        names = random.sample(["m", "x"], 2) if random.random() < 0.5 else ["m"]
        rig.join(
            worker(
                name,
                model=names[0],
                aliases=tuple(names[1:]),
                adapters=random.choice([(), ("sql",)]),
                max_model_len=random.choice([64, 128, 256, None]),
                kv_traits=random.choice([{}, {"weights": "v1"}, {"weights": "v2"}]),
            )
        )
        rig.leave(random.choice("cga") + random.choice("01"))
        present = [each.worker for each in rig.router.workers.values() if each.present]
        alias, lora = random.choice("mx"), random.choice(["", "sql"])
        able = [w for w in present if alias in (w.model, *w.aliases) and lora in ("", *w.adapters)]
        possible = [(w, w) for w in able if w.role is Role.AGGREGATED] + [
            (c, g)
            for c in able
            for g in able
            if (c.role, g.role) == (Role.PREFILL, Role.DECODE) and c.pairs_with(g)
        ]
        tokens = random.choice([10, 100, 200, 300])
        fitting = [
            legs for legs in possible if all((w.max_model_len or 999) > tokens for w in legs)
        ]
        if possible:
            placement = rig.serve(fresh(tokens), name=alias, lora=lora)
            assert route(placement) in [(c.id, g.id) for c, g in fitting or possible]
        else:
            with pytest.raises(NotReady):
                rig.place(name=alias, lora=lora)
    rig.assert_idle()
