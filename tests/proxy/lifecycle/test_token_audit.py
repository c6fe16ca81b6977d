"""The proxy compares its token counts with the engine's, and says so when they differ."""

import random
import subprocess

import pytest

from proxy.placement.count_check import AGREEMENTS_TO_RECOVER, CountCheck
from tests.harness import Cluster, Route, muster, wait_until
from tests.proxy.streams import HELLO, IMAGE, ask

TEMPLATE = "Speak as a sailor would. {% for m in messages %}{{ m.content }}{% endfor %}"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audit")
    (folder / "template.jinja").write_text(TEMPLATE)
    with Cluster(folder) as cluster:
        cluster.add_proxy()
        yield cluster


def serve(cluster, engine, name, *, own_template=True, record=None, **counts):
    """A model of its own. By default the proxy is not told of its engine's template."""
    flags = ["--served-model-name", name]
    flags += ["--chat-template", cluster.logs / "template.jinja"] * own_template
    record = {"model": name} | (record or {})
    cluster.add_pools(engine=engine, flags=flags, record=record, **counts or {"aggregated": 1})
    wait_until(lambda: any(state(cluster, name)[key] for key in ("tokenizer", "tokenizer_error")))
    return cluster.workers[-1]


def state(cluster, name):
    return cluster.proxies[0].state()["routing"]["models"][name]


def counts(cluster, name, prompt=HELLO):
    """Routing's, and the engine's."""
    response = ask(cluster.proxies[0], prompt, model=name)
    return Route.of(response).prompt, response.json()["usage"]["prompt_tokens"]


def status(cluster):
    command = muster("status", "--etcd", cluster.etcd.url)
    printed = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    return " ".join(printed.stdout.split())


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_after_a_mismatch_status_says_so_and_the_engine_tokenizes(cluster, engine):
    worker = serve(cluster, engine, engine)
    ours, theirs = counts(cluster, engine)
    assert ours != theirs
    assert f"Worker {worker.id} counted {theirs} tokens in a prompt, and a proxy {ours}" in status(
        cluster
    )
    long_chat = [{"role": "user", "content": "Tell me of the sea. " * 20}]
    assert len(set(counts(cluster, engine, long_chat))) == 1
    again = ask(cluster.proxies[0], long_chat, model=engine)
    assert Route.of(again).predicted_hit == again.json()["usage"]["prompt_tokens"] // 32 * 32


def test_a_stream_that_reports_no_count_is_checked_too(cluster):
    serve(cluster, "sglang", "streamed")
    ask(cluster.proxies[0], HELLO, model="streamed", stream=True)
    assert wait_until(lambda: state(cluster, "streamed")["token_mismatch"])["is_chat"]


def test_an_engine_that_cannot_tokenize_is_only_compared_with(cluster):
    serve(cluster, "trtllm", "paired", context=1, generation=1)
    ask(cluster.proxies[0], HELLO, model="paired", stream=True)
    assert "paired: token counts do not match, so routing cannot use" in status(cluster)
    refused = cluster.proxies[0].post("/tokenize", {"model": "paired", "messages": HELLO})
    assert (refused.status_code, refused.json()["error"]["code"]) == (503, "no_tokenizer")


def test_the_template_in_a_record_is_the_one_that_is_rendered(cluster):
    worker = serve(cluster, "vllm", "told", record={"chat_template": TEMPLATE})
    assert len(set(counts(cluster, "told"))) == 1
    counts(cluster, "told", [{"role": "user", "content": [IMAGE]}])  # Our count is only a guess.
    assert state(cluster, "told")["token_mismatch"] is None
    assert "/tokenize" not in [seen["path"] for seen in worker.stats()["requests"]]


def test_a_model_without_a_tokenizer_is_routed_by_the_engines_tokens(cluster):
    serve(cluster, "vllm", "lacking", own_template=False, record={"tokenizer": None})
    for prompt in (HELLO, "Hello there"):
        assert len(set(counts(cluster, "lacking", prompt))) == 1


@pytest.mark.parametrize("seed", range(20))
def test_doubt_lasts_until_enough_prompts_of_its_kind_have_agreed(seed):
    chance, check = random.Random(seed), CountCheck()
    chat_agreements = AGREEMENTS_TO_RECOVER
    for _ in range(1000):
        is_chat = chance.random() < 0.5
        differs = is_chat and chance.random() < 0.02
        check.note("worker", 10, 10 + differs, is_chat=is_chat)
        chat_agreements = 0 if differs else chat_agreements + is_chat
        assert check.doubts(is_chat=True) == (chat_agreements < AGREEMENTS_TO_RECOVER)
        assert not check.doubts(is_chat=False)
