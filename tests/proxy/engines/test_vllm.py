"""vLLM's hand-offs beyond a current NIXL: Mooncake, older releases, and a prefill that stops."""

import json
from contextlib import ExitStack

import pytest

from devengine import SIMULATED_TOKENIZER
from tests.controlplane.detection.servers import Server
from tests.harness import Route
from tests.proxy.scripted import Scripted
from tests.proxy.streams import PROMPTS, ask, request_for, stream, text_of

PARAMS = "kv_transfer_params"
OLD_TICKET = {
    "remote_block_ids": [1],
    "remote_engine_id": "e",
    "remote_host": "h",
    "remote_port": 1,
}
TRICKY = '"prompt_tokens_details":{"cached_tokens":40}'  # As the model's text.


def answering(text, finish_reason, cached, ticket=None):
    def answer(body):
        details = {"cached_tokens": cached} if cached else None
        usage = {"prompt_tokens": 40, "completion_tokens": 1, "total_tokens": 41}
        usage |= {"prompt_tokens_details": details}
        key = "delta" if body.get("stream") else "message"
        said = (
            {key: {"role": "assistant", "content": text}} if "messages" in body else {"text": text}
        )
        choices = [{"index": 0, "finish_reason": finish_reason} | said]
        if not body.get("stream"):
            return {"id": "x", "choices": choices, "usage": usage, PARAMS: ticket}
        chunks = {"id": "x", "choices": choices}, {"id": "x", "choices": [], "usage": usage}
        return "".join(f"data: {data}\n\n" for data in (*map(json.dumps, chunks), "[DONE]"))

    return answer


DECODES = answering(TRICKY, "stop", cached=40)


@pytest.fixture
def pair(stage):
    """Puts a prefill and a decode worker on the stage. Keywords go into the first one's record."""
    with ExitStack() as stack:

        def cast(prefills, decodes=DECODES, **record):
            for role, answer in (("CONTEXT", prefills), ("GENERATION", decodes)):
                paths = "/v1/completions", "/v1/chat/completions"
                server = stack.enter_context(Server(dict.fromkeys(paths, answer)))
                server.id = f"vllm-{server.server_port}"
                stack.callback(Scripted.leave, server, stage.cluster)
                record |= {"server_role": role, "tokenizer": str(SIMULATED_TOKENIZER)}
                yield Scripted.join(server, stage.cluster, **record)
                record = {}

        yield lambda *answers, **record: tuple(cast(*answers, **record))


def request_ids(server):
    return [",".join(headers.get_all("x-request-id")) for headers, _ in server.posts]


def test_mooncakes_legs_share_a_new_transfer_id_and_decode_is_told_the_rank(proxy, pair):
    record = {"engine_ids": ["e_dp0", "e_dp1"], "dp_ranks": 2, "bootstrap_port": 8998}
    prefill, decode = pair(answering("a", "length", cached=16), **record)
    for turn in range(8):
        response = ask(proxy, f"{turn} Hello", stop=["."])
        assert response.json()["usage"]["prompt_tokens_details"] == {"cached_tokens": 16}
        (headers, first), (_, second) = prefill.posts[-1], decode.posts[-1]
        rank = headers["x-data-parallel-rank"]
        assert Route.of(response).context.endswith(f"@{rank}")
        assert first[PARAMS]["do_remote_decode"]
        assert (first["ignore_eos"], "stop" in first) == (True, False)
        assert (second["stop"], "ignore_eos" in second) == (["."], False)
        assert second[PARAMS] == {
            "do_remote_decode": False,
            "do_remote_prefill": True,
            "transfer_id": first[PARAMS]["transfer_id"],
            "remote_engine_id": f"e_dp{rank}",
            "remote_bootstrap_addr": "http://127.0.0.1:8998",
        }
    assert len({body[PARAMS]["transfer_id"] for _, body in prefill.posts}) == 8


@pytest.mark.parametrize("record", [{}, {"engine_ids": ["e"], "bootstrap_port": 8998}])
def test_a_prefill_that_stops_and_gives_no_ticket_has_given_the_answer(proxy, pair, record):
    prefill, decode = pair(answering("Yes", "stop", cached=16), **record)
    for prompt in PROMPTS:
        response, streamed = ask(proxy, prompt), stream(proxy, prompt)
        assert text_of(response) == streamed.text() == "Yes"
        assert (streamed.finish_reasons(), streamed.done) == (["stop"], True)
        assert (streamed.usage(), response.json()["usage"]["total_tokens"]) == ((40, 1, 41), 41)
    assert (len(prefill.posts), decode.posts) == (4, [])

    assert text_of(ask(proxy, "Hello", min_tokens=5)) == TRICKY  # Prefill did not know the minimum.
    assert PARAMS not in decode.posts[0][1]


@pytest.mark.parametrize("cached", [0, 16])
def test_usage_has_prefills_hits_when_the_ticket_lacks_them(proxy, pair, cached):
    pair(answering("a", "length", cached, OLD_TICKET))
    for prompt in PROMPTS:
        response, streamed = ask(proxy, prompt), stream(proxy, prompt)
        assert text_of(response) == streamed.text() == TRICKY
        for usage in (response.json()["usage"], streamed.chunks[-1]["usage"]):
            assert usage["prompt_tokens_details"] == {"cached_tokens": cached}


@pytest.mark.parametrize(("version", "lone_ids"), [("0.32.0", 1), ("0.10.2", 2)])
def test_each_sequence_and_attempt_has_a_request_id_of_its_own(proxy, pair, version, lone_ids):
    failures = [500]
    prefill, decode = pair(
        answering("a", "length", 0, OLD_TICKET),
        lambda body: failures.pop() if failures and body["prompt"] == "Fail" else DECODES(body),
        version=version,
    )

    def ids_for(*requests):
        prefill.posts.clear(), decode.posts.clear()
        for request in requests:
            response = proxy.post(*request, headers={"x-request-id": "mine"})
            assert (response.status_code, response.headers["x-request-id"]) == (200, "mine")
        assert sorted(request_ids(prefill)) == sorted(request_ids(decode))
        assert all(each.startswith("mine") and "," not in each for each in request_ids(decode))
        return len(set(request_ids(decode)))

    assert ids_for(request_for("Hello", n=3)) == 3
    assert ids_for(request_for("Hello"), request_for("Hello")) == lone_ids
    assert ids_for(request_for("Fail")) == 2
