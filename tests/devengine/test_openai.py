"""What every contract inherits from the plain OpenAI one, and the command itself."""

import subprocess
import sys

import openai
import pytest
from click.testing import CliRunner

from devengine.simulated import expected_text, prompt_ids
from muster.commands.devengine import command
from tests.devengine.client import cached_tokens, choice, events, in_background, text
from tests.harness import wait_until


@pytest.fixture
def worker(devengine):
    return devengine("--engine openai --max-model-len 1000")


@pytest.mark.parametrize("stream", [False, True])
def test_the_official_client_chats_with_tools_and_images(worker, stream):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
    messages = [{"role": "user", "content": [{"type": "text", "text": "An emoji?"}, image]}]
    tools = [{"type": "function", "function": {"name": "look"}}]
    with openai.OpenAI(base_url=f"{worker.http.base_url}/v1", api_key="none") as client:
        reply = client.chat.completions.create(
            model="m", messages=messages, tools=tools, max_completion_tokens=30, stream=stream
        )
        parts = [c.choices[0].delta for c in reply] if stream else [reply.choices[0].message]
    assert "".join(part.content for part in parts) == expected_text(messages, 30, tools=tools)


@pytest.mark.parametrize("spare", [None, 0, 1])
def test_an_answer_limited_only_by_the_context_length_ends_by_itself(worker, prompt, spare):
    limit = None if spare is None else 1000 - len(prompt_ids(prompt)) - spare
    answer = choice(worker.complete(prompt=prompt, max_tokens=limit))
    assert (answer["text"], answer["finish_reason"]) == (expected_text(prompt), "stop")


@pytest.mark.parametrize("option", [{"ignore_eos": True}, {"min_tokens": 300}])
def test_the_natural_end_can_be_put_off(worker, prompt, option):
    usage = worker.complete(prompt=prompt, max_tokens=None, **option).json()["usage"]
    assert usage["completion_tokens"] >= 300


def test_text_is_held_back_while_it_could_begin_a_stop_string(worker, prompt):
    whole = expected_text(prompt, 20)
    response = worker.complete(prompt=prompt, max_tokens=20, stop=whole[30:50], stream=True)
    assert events(response)[0]["choices"][0]["text"] == expected_text(prompt, 1)
    assert text(response) == whole[:30]


def test_a_seed_matters_only_above_temperature_zero(worker, prompt):
    assert text(worker.complete(prompt=prompt, seed=4)) == expected_text(prompt, 16)
    sampled = text(worker.complete(prompt=prompt, seed=4, temperature=0.5))
    assert sampled == expected_text(prompt, 16, seed=4) != expected_text(prompt, 16)


def test_a_batch_has_n_choices_for_each_prompt_and_counts_each_prompt_once(worker):
    reply = worker.complete(prompt=[[5, 6], [7]], n=2, max_tokens=3).json()
    expected = [expected_text([5, 6], 3)] * 2 + [expected_text([7], 3)] * 2
    assert [(c["index"], c["text"]) for c in reply["choices"]] == list(enumerate(expected))
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (3, 12)


def test_echo_logprobs_and_streamed_usage(worker):
    options = {"echo": True, "logprobs": 0, "stream_options": {"include_usage": True}}
    response = worker.complete(prompt="Hi", max_tokens=2, stream=True, **options)
    first, _, last = events(response)
    assert text(response) == "Hi" + expected_text("Hi", 2)
    assert first["choices"][0]["logprobs"]["tokens"] == ["H", "i", expected_text("Hi", 1)]
    assert (last["choices"], last["usage"]["total_tokens"]) == ([], 4)


def test_a_repeated_prompt_hits_its_whole_blocks(worker, prompt):
    hits = [cached_tokens(worker.complete(prompt=prompt)) for _ in range(2)]
    assert hits == [0, (len(prompt_ids(prompt)) - 1) // 32 * 32]


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ({"prompt": [1] * 1000}, "maximum context length"),
        ({"prompt": ""}, "empty"),
        ({}, "prompt must be"),
        ({"prompt": [1, -1]}, "prompt must be"),
        ({"prompt": "a", "max_tokens": 0}, "max_tokens"),
        ({"prompt": "a", "min_tokens": 17}, "min_tokens"),
        ({"prompt": "a", "stream_options": {"include_usage": True}}, "`stream`"),
        ({"messages": [{"content": 5}]}, "chat template"),
    ],
)
def test_a_bad_request_is_a_400_that_says_why(worker, body, complaint):
    response = worker.complete(**body)
    assert response.status_code == 400
    assert complaint in response.json()["error"]["message"]


def test_prefill_is_a_queue_that_a_departed_client_leaves(devengine):
    worker = devengine("--engine openai --prefill-tokens-per-second 100")
    body = {"prompt": [1] * 100_000, "stream": True}
    with worker.http.stream("POST", "/v1/completions", json=body):
        second = in_background(worker.complete, prompt="a")
        wait_until(lambda: worker.stats()["waiting"] == 1)
    assert text(second.result()) == expected_text("a", 16)
    assert worker.stats().items() >= {"aborted": 1, "finished": 1, "tokens_computed": 1}.items()


def test_the_key_is_required_and_never_shown(devengine):
    worker = devengine("--engine openai --api-key sesame")
    assert worker.get("/health").is_success
    assert worker.complete(prompt="a").status_code == 401
    assert worker.complete({"authorization": "Bearer sesame"}, prompt="a").is_success
    assert "sesame" not in worker.get("/dev/stats").text


def test_workers_of_one_process_keep_their_own_stats_and_stop_cleanly(start):
    first = start("--simulated --workers 3", ports=3)
    third = first.http.base_url.copy_with(port=first.port + 2)
    wait_until(lambda: first.post(f"{third}/v1/completions", json={"prompt": "a"}))
    assert first.stats()["received"] == 0
    assert first.get(f"{third}/dev/stats").json()["requests"][0]["body"] == {"prompt": "a"}
    assert first.process.terminate() == 0


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--engine sglang --release late", "0.5.4, 1.0.1"),
        ("--engine openai --role prefill", "always aggregated"),
        ("--port 65535 --workers 2", "ports end"),
        ("--kv-events-endpoint 5557", "tcp://HOST:PORT"),
    ],
)
def test_wrong_flags_are_explained(flags, complaint, monkeypatch):
    monkeypatch.setattr("muster.logs.configure", lambda *_: None)
    result = CliRunner().invoke(command, ["--simulated", *flags.split()])
    assert result.exit_code == 2
    assert complaint in result.output


def test_the_simulated_model_loads_neither_numpy_nor_the_hub():
    script = """
import sys, muster.commands.devengine, devengine.host
devengine.host.load_model(None)
sys.exit(bool({"numpy", "huggingface_hub"} & sys.modules.keys()))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
