"""Each engine's hand-off, against workers that are as strict as the real ones."""

import pytest

from devengine.simulated import expected_text, prompt_ids
from proxy.engines.trtllm import signature_header
from proxy.protocol.fields import raw
from tests.harness import Route
from tests.proxy.streams import HELLO, PROMPTS, ask, stream, text_of

ENGINES = ["trtllm", "sglang", "vllm"]
RELEASES = [
    *[(engine, ()) for engine in ENGINES],
    ("trtllm", ("--release", "early")),
    ("trtllm", ("--release", "mid")),
    ("sglang", ("--release", "0.5.4")),
]


@pytest.mark.parametrize(("engine", "flags"), RELEASES)
def test_a_prompt_is_prefilled_on_one_worker_and_decoded_on_another(stage, proxy, engine, flags):
    prefill, decode = stage.cast(engine, flags=flags)
    for prompt in [*PROMPTS, [5, 6, 7], [9]]:
        expected, length = expected_text(prompt, 12), len(prompt_ids(prompt))
        whole, streamed = ask(proxy, prompt), stream(proxy, prompt)
        assert text_of(whole) == streamed.text() == expected
        assert streamed.done
        assert streamed.usage() == (length, 12, length + 12)
        assert (Route.of(whole).context, Route.of(whole).generation) == (prefill.id, decode.id)
        assert "disaggregated_params" not in whole.text
    assert decode.since("tokens_received") > 0
    assert prefill.since("pinned") == 0


@pytest.mark.parametrize("engine", [*ENGINES, "openai"])
def test_an_aggregated_worker_serves_the_official_client(stage, proxy, engine):
    stage.cast(engine, aggregated=1)
    chunks = proxy.openai().chat.completions.create(
        model="any name", messages=HELLO, max_tokens=8, stream=True
    )
    assert "".join(c.choices[0].delta.content or "" for c in chunks) == expected_text(HELLO, 8)


@pytest.mark.parametrize("engine", ENGINES)
def test_one_token_is_enough_for_a_hand_off(stage, proxy, engine):
    prefill, _ = stage.cast(engine)
    assert stream(proxy, "Hello", max_tokens=1).text() == expected_text("Hello", 1)
    assert prefill.since("pinned") == 0


@pytest.mark.parametrize("prompt", PROMPTS)
def test_an_answer_that_ends_at_the_first_token_keeps_its_text_and_usage(stage, proxy, prompt):
    prefill, decode = stage.cast("trtllm")
    prefill.inject(finish_at_first_token=True)
    whole, streamed = ask(proxy, prompt), stream(proxy, prompt)
    assert text_of(whole) == streamed.text() == expected_text(prompt, 1)
    assert streamed.finish_reasons() == ["stop"]
    assert streamed.usage()[1] == 1
    assert streamed.done
    assert "prompt_token_ids" not in whole.json()
    assert decode.since("received") == 0


@pytest.mark.parametrize("engine", ENGINES)
def test_a_clients_hand_off_fields_never_reach_a_worker(stage, proxy, engine):
    workers = stage.cast(engine)
    forged = {
        "disaggregated_params": {"request_type": "generation_only", "ctx_info_endpoint": "forged"},
        "kv_transfer_params": {"do_remote_prefill": True, "remote_host": "forged"},
        "bootstrap_host": "forged",
        "rid": "forged",
        "routed_dp_rank": "forged",
    }
    assert text_of(ask(proxy, "Hello", **forged)) == expected_text("Hello", 12)
    for worker in workers:
        assert "forged" not in str(worker.last_request())


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_unknown_fields_pass_untouched_and_in_order(stage, proxy, engine):
    extras = {"zeta": {"big": 2**63 - 1, "text": "é\n"}, "alpha": [1.5, None]}
    workers = stage.cast(engine)
    assert ask(proxy, "Hello", **extras).status_code == 200
    for worker in workers:
        body = worker.last_request()["body"]
        assert [item for item in body.items() if item[0] in extras] == list(extras.items())


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("streamed", [False, True])
def test_a_workers_400_stays_a_400_and_is_not_retried(stage, proxy, engine, streamed):
    prefill, _ = stage.cast(engine)
    response = ask(proxy, "Hello", max_tokens=10**6, stream=streamed)
    assert response.status_code == 400
    assert response.json()["error"]["type"] == "invalid_request_error"
    assert response.json()["error"]["message"]
    assert prefill.since("received") <= 1


@pytest.mark.parametrize("engine", ["trtllm", "vllm"])
def test_stream_options_without_a_stream_strand_no_ticket(stage, proxy, engine):
    prefill, decode = stage.cast(engine)
    assert ask(proxy, "Hello", stream_options={"include_usage": True}).status_code == 400
    assert (prefill.since("pinned"), decode.since("received")) == (0, 0)


def test_a_client_cannot_turn_a_workers_request_ids_off(stage, proxy):
    prefill, _ = stage.cast("trtllm")
    assert ask(proxy, "Hello", disagg_request_id=1).status_code == 400
    assert ask(proxy, "Hello").status_code == 200
    assert prefill.last_request()["body"]["disaggregated_params"]["disagg_request_id"] >= 2**62


def test_a_named_tool_goes_to_generation_without_token_ids(stage, proxy):
    _, decode = stage.cast("trtllm")
    tool = {"type": "function", "function": {"name": "lookup"}}
    assert ask(proxy, HELLO, tools=[tool], tool_choice=tool).status_code == 200
    assert "prompt_token_ids" not in decode.last_request()["body"]


def test_the_signature_matches_a_known_one():
    header = signature_header({"encoded_opaque_state": raw("AAEC")}, "0123456789abcdef")
    assert b"sha256=95aff470699d402955685fcc3e6f5680e4fa1d10879365afac0f22445ff38daa" in header


def test_hand_offs_are_signed_for_workers_that_demand_it(cluster):
    key = ("--internal-request-auth-key", "0123456789abcdef")
    cluster.add_pair(flags=key)
    assert text_of(ask(cluster.add_proxy(*key), "Hello")) == expected_text("Hello", 12)
    assert ask(cluster.add_proxy(), "Hello").status_code == 400


def test_vllm_is_asked_for_token_ids_that_only_a_client_who_wants_them_sees(stage, proxy):
    _, decode = stage.cast("vllm")
    assert "token_ids" not in ask(proxy, HELLO, stream=True).text
    assert decode.last_request()["body"]["return_token_ids"] is True
    assert stream(proxy, HELLO, return_token_ids=True).choices()[-1]["token_ids"]


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_each_data_parallel_rank_is_a_target(stage, proxy, engine):
    prefill, _ = stage.cast(engine, flags=("--dp-size", 2), record={"dp_ranks": 2})
    prompts = [[i] * 40 for i in range(4)]
    responses = [ask(proxy, prompt) for prompt in prompts]
    assert [text_of(r) for r in responses] == [expected_text(prompt, 12) for prompt in prompts]
    assert {Route.of(r).context for r in responses} == {f"{prefill.id}@0", f"{prefill.id}@1"}
    first, second = prefill.stats()["cached_blocks"]
    assert first == second > 0


def test_models_on_different_engines_share_a_cluster(stage, proxy):
    stage.cast("trtllm", record={"model": "one"})
    _, decode = stage.cast("sglang", record={"model": "two"})
    assert [card["id"] for card in proxy.get("/v1/models").json()["data"]] == ["one", "two"]
    assert Route.of(ask(proxy, "Hello", model="two")).generation == decode.id
    unknown = ask(proxy, "Hello", model="three")
    assert unknown.status_code == 404
    assert "one, two" in unknown.json()["error"]["message"]
