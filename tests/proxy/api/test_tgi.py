"""The TGI variant, through Hugging Face's own client."""

import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import BadRequestError

from devengine.simulated import expected_ids, expected_text, prompt_ids

PROMPT = "Once upon a time"


@pytest.fixture(scope="module")
def proxy(module_cluster):
    module_cluster.add_worker("aggregated", engine="vllm")
    return module_cluster.add_proxy("--lightllm-api", "tgi")


@pytest.fixture
def generate(proxy):
    return InferenceClient(proxy.url, token="unused", timeout=30).text_generation


def test_text(generate):
    assert generate(PROMPT, max_new_tokens=5) == expected_text(PROMPT, 5)
    full = generate(PROMPT, max_new_tokens=5, return_full_text=True, watermark=False)
    assert full == PROMPT + expected_text(PROMPT, 5)


def test_details_and_a_stop(generate):
    stop = expected_text(PROMPT, 3).removeprefix(expected_text(PROMPT, 2))
    output = generate(PROMPT, max_new_tokens=9, stop=[stop], details=True)
    details = output.details
    assert output.generated_text == expected_text(PROMPT, 2)
    assert (details.finish_reason, details.generated_tokens) == ("stop", 3)
    assert [token.id for token in details.tokens] == expected_ids(PROMPT, 3)
    assert details["prompt_tokens"] == len(prompt_ids(PROMPT))


def test_a_stream_ends_with_the_whole_text(generate):
    assert "".join(generate(PROMPT, max_new_tokens=5, stream=True)) == expected_text(PROMPT, 5)
    *others, last = generate(PROMPT, max_new_tokens=5, stream=True, details=True)
    assert [event.generated_text for event in others] == [None] * 4
    assert (last.generated_text, last.details.generated_tokens) == (expected_text(PROMPT, 5), 5)


def test_best_of_picks_the_likeliest_sample(generate):
    output = generate(PROMPT, max_new_tokens=5, do_sample=True, seed=1, best_of=3, details=True)
    beams = output.details["beam_sequences"]
    assert [b["generated_text"] for b in beams] == [
        expected_text(PROMPT, 5, seed=s) for s in (1, 2, 3)
    ]
    assert output.generated_text == max(beams, key=lambda beam: beam["logprob"])["generated_text"]


def test_what_lightllm_ignores_is_ignored_but_a_grammar_is_refused(generate):
    ignored = {"typical_p": 0.5, "truncate": 1, "watermark": True, "decoder_input_details": True}
    output = generate(PROMPT, max_new_tokens=5, details=True, **ignored)
    assert output.generated_text == expected_text(PROMPT, 5)
    with pytest.raises(BadRequestError, match="grammar"):
        generate(PROMPT, grammar={"type": "regex", "value": "a+"})


def test_a_reply_can_be_wrapped_in_a_list(module_cluster, proxy):
    listing = module_cluster.add_proxy("--lightllm-api", "tgi-list")
    reply = listing.post("/generate", {"inputs": PROMPT, "parameters": {"max_new_tokens": 2}})
    assert reply.json() == [{"generated_text": expected_text(PROMPT, 2)}]
