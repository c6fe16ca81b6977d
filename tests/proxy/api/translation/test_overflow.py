import pytest

from proxy.api.translation.overflow import overflow_in
from proxy.protocol.errors import ApiError
from worker_agent.lightllm.failures import too_long

MOST = "This model's maximum context length is 300 tokens"
SAID = {
    "vllm": (f"{MOST}. However, your prompt contains 412 input tokens, which", (412, 300)),
    "vllm stopped counting": (f"{MOST}. However, your prompt contains at least 301", (None, 300)),
    "vllm in characters": (f"{MOST}. However, your prompt contains 9000 characters", (None, 300)),
    "sglang": (
        "Input length (412 tokens) exceeds the maximum allowed length (300 tokens).",
        (412, 300),
    ),
    "sglang with the answer": (
        f"{MOST} on this server. You requested a total of 350 tokens: 150 tokens from the input",
        (150, 300),
    ),
    "trtllm": (
        "The sum of prompt length (412.0), query length (0) should not exceed max_num_tokens (300)",
        (412, 300),
    ),
    "another mistake": ("temperature must be positive", None),
}


@pytest.mark.parametrize("name", SAID)
def test_an_overflow_is_known_by_its_words(name):
    message, expected = SAID[name]
    assert overflow_in(ApiError(400, message)) == expected


def test_or_by_its_code():
    refusal = too_long(412, 300)
    assert overflow_in(ApiError(400, str(refusal), code="context_length_exceeded")) == (412, 300)
