import pytest

from tests.harness import Route
from tests.proxy.streams import ask


def test_each_leg_is_told_its_rank_since_the_room_may_not_pick_it(stage, proxy):
    prefill, decode = stage.cast("sglang", flags=("--dp-size", 2), record={"dp_ranks": 2})
    prefill_ranks = set()
    for token in range(4):
        route = Route.of(ask(proxy, [token] * 40))
        to_prefill, to_decode = prefill.last_request()["body"], decode.last_request()["body"]
        rank = to_prefill["routed_dp_rank"]
        assert route.context == f"{prefill.id}@{rank}"
        assert route.generation == f"{decode.id}@{to_decode['routed_dp_rank']}"
        assert to_prefill["disagg_prefill_dp_rank"] == to_decode["disagg_prefill_dp_rank"] == rank
        assert to_prefill["bootstrap_room"] % 2 == rank  # Old releases go by that alone.
        prefill_ranks.add(rank)
    assert prefill_ranks == {0, 1}


def test_a_client_cannot_name_an_address_for_a_worker_to_dial(stage, proxy):
    workers = stage.cast("sglang")
    forged = {"http_worker_ipc": "forged", "encoder_urls": ["forged"], "kv_hints": {"a": "forged"}}
    body = {"text": "a", "sampling_params": {"max_new_tokens": 2}}
    assert proxy.post("/generate", body | forged).status_code == 200
    for worker in workers:
        assert "forged" not in str(worker.last_request("/generate"))


@pytest.mark.parametrize("name", ["return_routed_experts", "return_indexer_topk"])
def test_records_of_the_prompt_that_decode_does_not_have_are_refused_by_name(stage, proxy, name):
    stage.cast("sglang")
    response = ask(proxy, "a", **{name: True})
    assert (response.status_code, response.json()["error"]["param"]) == (400, name)
    assert ask(proxy, "a", **{name: False}).status_code == 200
