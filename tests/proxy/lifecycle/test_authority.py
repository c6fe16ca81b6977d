"""The engine is the authority on tokens: a stream goes on from its own prompt, or not at all."""

import json
import shutil

import pytest

from devengine import SIMULATED_TOKENIZER
from devengine.simulated import expected_text
from tests.harness import wait_until
from tests.proxy.lifecycle.test_resume import assert_seamless
from tests.proxy.scripted import DONE, token
from tests.proxy.streams import HELLO, PROMPTS, Stream, request_for, stream

# Unlike the simulated model's own, it does not loop over a message's parts.
TEMPLATE = (
    "{{ greeting }}{% for m in messages %}<|im_start|>{{ m.role }}: {{ m.content }}<|im_end|>"
    "{% endfor %}<|im_start|>assistant:"
)
TWO_PARTS = [{"role": "user", "content": [{"type": "text", "text": t} for t in ("Hi", "there")]}]
OLD_SGLANG = {"flags": ("--release", "0.5.4"), "record": {"version": "0.5.4"}}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    (folder / "template.jinja").write_text(TEMPLATE)
    shutil.copytree(SIMULATED_TOKENIZER, folder / "greedy")
    (folder / "greedy/generation_config.json").write_text('{"temperature": 0}')
    # Another model's vocabulary: it has other ids for the words, and lacks one.
    shutil.copytree(SIMULATED_TOKENIZER, folder / "other")
    other = json.loads((folder / "other/tokenizer.json").read_text())
    vocabulary = other["model"]["vocab"]
    words = [token for token, number in vocabulary.items() if 259 <= number < 515]
    vocabulary |= zip(words, [vocabulary[word] for word in reversed(words)], strict=True)
    other["model"]["merges"] = other["model"]["merges"][1:]
    other["normalizer"] = {"type": "NFD"}
    (folder / "other/tokenizer.json").write_text(json.dumps(other))
    return folder


def own_template(files):
    defaults = ("--default-chat-template-kwargs", '{"greeting": "Ahoy"}')
    return ("--chat-template", files / "template.jinja", *defaults)


def cast_model(stage, engine, name, tokenizer, *, flags=(), record=None, **counts):
    """A model of its own, since a proxy keeps the tokenizer that it has loaded for a name."""
    record = {"model": name, "tokenizer": tokenizer and str(tokenizer)} | (record or {})
    flags = (*flags, "--served-model-name", name)
    worker = stage.cast(engine, flags=flags, record=record, **counts)[-1]
    state = "tokenizer" if tokenizer else "tokenizer_error"
    wait_until(lambda: stage.proxy.state()["routing"]["models"][name][state])
    return worker


def assert_resumes(proxy, worker, prompt, **fields):
    unbroken = stream(proxy, prompt, **fields)
    worker.inject(cut_after=3, times=2)
    assert_seamless(stream(proxy, prompt, **fields), unbroken)


def assert_ends_in_an_error(proxy, worker, prompt, reason="could not be checked", **fields):
    unbroken = stream(proxy, prompt, **fields)
    worker.inject(cut_after=3, times=1)
    broken = stream(proxy, prompt, **fields)
    assert not broken.done
    assert reason in broken.error["message"]
    assert unbroken.text().startswith(broken.text())


@pytest.mark.parametrize(
    ("engine", "counts"), [("sglang", {}), ("sglang", {"aggregated": 1}), ("trtllm", {})]
)
def test_a_chat_goes_on_from_a_template_that_only_the_engine_has(
    stage, proxy, files, engine, counts
):
    worker = stage.cast(engine, flags=own_template(files), **counts)[-1]
    for chat in (HELLO, TWO_PARTS):
        assert_resumes(proxy, worker, chat)


def test_where_the_engine_only_counts_another_count_ends_the_stream(stage, proxy, files):
    (worker,) = stage.cast("trtllm", flags=own_template(files), aggregated=1)
    assert_ends_in_an_error(proxy, worker, HELLO)


def test_where_the_engine_only_counts_the_template_in_its_record_serves(stage, proxy, files):
    record = {"chat_template": TEMPLATE, "template_defaults": {"greeting": "Ahoy"}}
    (worker,) = stage.cast("trtllm", flags=own_template(files), record=record, aggregated=1)
    assert_resumes(proxy, worker, HELLO)


def test_a_worker_with_another_template_is_no_witness(stage, proxy, files):
    record = {"chat_template": TEMPLATE, "template_defaults": {"greeting": "Ahoy"}}
    (old,) = stage.cast("sglang", flags=own_template(files), record=record, aggregated=1)
    expected = stream(proxy, HELLO).text()
    stage.cast("sglang", aggregated=1)
    old.inject(cut_after=3)
    streams = [stream(proxy, HELLO) for _ in range(2)]
    (moved,) = [each for each in streams if each.text()[:5] == expected[:5]]
    assert (moved.text(), moved.done) == (expected, True)


def test_with_no_tokenizer_or_a_wrong_one_the_engine_tokenizes_the_output_too(stage, proxy, files):
    for name, tokenizer in (("lacking", None), ("mistaken", files / "other")):
        worker = cast_model(stage, "sglang", name, tokenizer, aggregated=1)
        for prompt in (*PROMPTS, [5, 6, 7]):
            assert_resumes(proxy, worker, prompt, model=name)


def test_another_models_vocabulary_never_reaches_an_engine_that_only_counts(stage, proxy, files):
    worker = cast_model(stage, "trtllm", "mistaken", files / "other", aggregated=1)
    assert_resumes(proxy, worker, "Hello", model="mistaken")  # From its text.
    for prompt in (HELLO, [5, 6, 7]):
        assert_ends_in_an_error(proxy, worker, prompt, model="mistaken")


@pytest.mark.parametrize("options", [{}, OLD_SGLANG], ids=["new", "old"])
def test_a_chat_goes_on_with_the_models_sampling_defaults(stage, proxy, files, options):
    greedy = ("--generation-config", files / "greedy/generation_config.json")
    options = options | {"flags": (*options.get("flags", ()), *greedy)}
    tokenizer = files / "greedy" if "record" in options else SIMULATED_TOKENIZER
    name = f"greedy-{len(options)}"
    worker = cast_model(stage, "sglang", name, tokenizer, aggregated=1, **options)
    assert_resumes(proxy, worker, HELLO, model=name)


def test_a_chat_without_a_limit_goes_on_where_the_cache_is_shorter_than_the_context(stage, proxy):
    (worker,) = stage.cast("sglang", flags=("--max-total-tokens", 256), aggregated=1)
    assert_resumes(proxy, worker, HELLO, max_tokens=None)


def test_vllm_takes_a_completions_null_limit_for_its_default_across_a_break(stage, proxy):
    (worker,) = stage.cast("vllm", aggregated=1)
    assert_resumes(proxy, worker, "Hello", max_tokens=None)


def test_a_release_that_ignores_the_ids_does_not_start_the_answer_again(stage, proxy):
    (worker,) = stage.cast("sglang", flags=OLD_SGLANG["flags"], aggregated=1)
    assert_ends_in_an_error(proxy, worker, HELLO, "ignored its token ids")


def test_a_client_gets_only_the_counts_that_it_asked_for(stage, proxy):
    (worker,) = stage.cast("sglang", aggregated=1)
    worker.inject(cut_after=3, times=1)
    resumed = stream(proxy, HELLO, stream_options=None)
    assert resumed.done
    assert all(chunk["choices"] and not chunk.get("usage") for chunk in resumed.chunks)


@pytest.mark.parametrize("counts", [{}, {"aggregated": 1}])
def test_tensorrt_llm_keeps_the_fields_that_only_its_chats_take(stage, proxy, counts):
    worker = stage.cast("trtllm", **counts)[-1]
    fields = {"store": False, "cache_salt": "pepper", "logprobs": True}
    unbroken = stream(proxy, HELLO, **fields)
    worker.inject(cut_after=3, times=1)
    resumed = stream(proxy, HELLO, **fields)
    assert_seamless(resumed, unbroken)
    assert worker.last_request()["body"].items() >= fields.items()
    assert [c.get("logprobs") for c in resumed.choices()] == [
        c.get("logprobs") for c in unbroken.choices()
    ]


def test_a_chat_goes_on_with_the_stops_of_a_built_in_template(stage, proxy):
    (worker,) = stage.cast("sglang", record={"template_stops": ["User:"]}, aggregated=1)
    assert_resumes(proxy, worker, HELLO)
    assert worker.last_request()["body"]["stop"] == ["User:"]


def test_a_completion_with_a_suffix_is_not_resumed(proxy, scripts):
    scripts.append([token("def f():")])
    assert "suffix" in stream(proxy, "Hello", suffix="return x").error["message"]


def test_the_tokenizer_follows_a_rollout(stage, proxy, files):
    def tokens():
        return proxy.post("/tokenize", {"model": "rolled", "prompt": text}).json()["tokens"]

    text = expected_text("Hello", 5)
    old = cast_model(stage, "trtllm", "rolled", files / "other", aggregated=1)
    before = tokens()
    # Other flags make it another process. At the same address it would replace the old worker.
    flags = own_template(files)
    new = cast_model(stage, "trtllm", "rolled", SIMULATED_TOKENIZER, flags=flags, aggregated=1)
    assert {old.id, new.id} <= proxy.worker_ids()
    assert tokens() == before
    stage.cluster.etcd.delete(old.key)
    wait_until(lambda: tokens() != before)


def chunk(delta, finish_reason=None, **more):
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason} | more
    return f"data: {json.dumps({'choices': [choice], 'prompt_token_ids': [5, 6]})}\n\n"


ROLE = chunk({"role": "assistant"})


def test_a_chat_whose_reasoning_was_hidden_goes_on_only_if_it_comes_out_the_same(proxy, scripts):
    scripts += [[ROLE, chunk({"content": "The answer"})], [ROLE, chunk({"content": "An answer"})]]
    broken = stream(proxy, HELLO, include_reasoning=False)
    assert broken.text() == "The answer"
    assert "came out differently" in broken.error["message"]


def test_a_chat_that_breaks_before_its_first_text_starts_again(proxy, scripts):
    opens_reasoning = chunk({}, token_ids=[7])
    rest = [chunk({"reasoning": "Hm"}), chunk({"content": "Yes"}, "stop"), DONE]
    scripts += [[ROLE, opens_reasoning], [ROLE, opens_reasoning, *rest]]
    whole = Stream.of(proxy.post(*request_for(HELLO, stream=True)))
    assert (whole.text(), whole.done, len(whole.chunks)) == ("Yes", True, 4)
