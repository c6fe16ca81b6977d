"""SmolLM2 in NumPy, against replies recorded from vLLM 0.32.0 running the same model."""

import json

import pytest

from devengine import DEFAULT_MODEL
from devengine.download import DownloadFailed, download
from tests.devengine.client import (
    DATA,
    cached_tokens,
    choice,
    dual_dispatch,
    events,
    text,
    trtllm_prefill,
    vllm_prefill,
)

QUESTION = {"messages": [{"role": "user", "content": "Name one colour."}], "max_tokens": 5}
VLLMS_ANSWER = "One colour is blue."


@pytest.fixture(scope="module")
def real(start):
    try:
        folder = download(DEFAULT_MODEL)
    except DownloadFailed as error:
        pytest.skip(str(error))
    return lambda flags, **options: start(
        f"--model {folder} --served-model-name smol {flags}", **options
    )


@pytest.fixture(scope="module")
def vllm(real):
    return real("--engine vllm")


def capture(name):
    recorded = json.loads((DATA / f"vllm-{name}.json").read_text())
    return recorded["request"]["body"], recorded["response"]


@pytest.mark.parametrize("name", ["chat-stream-token-ids", "completion-stream-token-ids"])
def test_a_stream_has_vllms_tokens_in_vllms_places(vllm, name):
    def essence(chunks):
        return [
            [chunk.get("prompt_token_ids")]
            + [{k: v for k, v in c.items() if v is not None} for c in chunk["choices"]]
            for chunk in chunks
        ]

    body, response = capture(name)
    recorded = [json.loads(event[6:]) for event in response["body_text"].split("\n\n")[:-2]]
    assert essence(events(vllm.complete(**body))) == essence(recorded)


def test_a_resumed_chat_has_vllms_tokens_with_and_without_the_cache(vllm):
    body, response = capture("resume-chat-by-token-ids")
    for hits in (0, 32):
        reply = vllm.complete(**body)
        assert choice(reply)["token_ids"] == response["body"]["choices"][0]["token_ids"]
        assert cached_tokens(reply) == hits


def test_vllms_hand_off_has_the_recorded_fields_and_text(real, vllm):
    body, response = capture("prefill-chat")
    leg = vllm_prefill(vllm, **body | {"max_tokens": 6})
    assert leg["kv_transfer_params"].keys() == response["body"]["kv_transfer_params"].keys()
    with real("--engine vllm --role decode") as decode:
        assert text(decode.complete(**leg)) == "The Harbour Log is a comprehensive"


def test_sampling_follows_the_seed(vllm):
    def sample(seed):
        return text(vllm.complete(prompt="Once", max_tokens=4, temperature=1.5, seed=seed))

    assert sample(1) == sample(1) != sample(2)


def test_tensorrt_llms_hand_off_moves_the_whole_cache_between_processes(real):
    with real("--role context") as prefill, real("--role generation") as decode:
        assert text(decode.complete(**trtllm_prefill(prefill, **QUESTION))) == VLLMS_ANSWER
        stats = decode.stats()
    kv_bytes = 34 * 30 * 2 * 3 * 64 * 4  # Tokens, layers, K and V, heads, features, float32.
    assert (stats["tokens_computed"], stats["bytes_received"]) == (0, kv_bytes)


def test_sglangs_hand_off_gives_the_same_text(real):
    with real("--engine sglang --role prefill") as p, real("--engine sglang --role decode") as d:
        assert text(dual_dispatch(p, d, "/v1/chat/completions", **QUESTION)[1]) == VLLMS_ANSWER


def test_a_folder_without_a_model_is_explained(tmp_path):
    with pytest.raises(DownloadFailed, match=r"has no config\.json"):
        download(str(tmp_path))
