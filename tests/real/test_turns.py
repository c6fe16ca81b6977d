"""Agents' turns on real vLLM and SGLang, with their own parsers, broken at every event."""

from functools import partial

import pytest

from tests.harness import Cluster
from tests.proxy.cutter import Cutter
from tests.proxy.sdk_turns import READERS, Question, assert_no_cut_shows, by_chat
from tests.real import reciter
from tests.real.clusters import add_proxy, serving
from tests.real.engines import MODEL, START_TIMEOUT

pytestmark = pytest.mark.timeout(START_TIMEOUT + 120)

ENGINES = ["vllm", "sglang"]
WEATHER = partial(Question, MODEL, "What is the weather, and the time?", reciter.TOOLS)


@pytest.fixture(scope="module", params=ENGINES)
def stage(request, tmp_path_factory):
    """A pair, with a cutter before its decode instance."""
    with Cluster(tmp_path_factory.mktemp(request.param)) as cluster:
        roles = ("context", "generation")
        workers = [reciter.start(request.param, role, cluster.logs) for role in roles]
        with Cutter(workers[1].url) as cutter:
            workers[1].url = cutter.url
            with serving(cluster, workers, reciter.weights()):
                yield cluster, add_proxy(cluster), cutter


def assert_recited(turn, script):
    assert (turn.reasoning.strip(), turn.text.strip()) == (script.reasoning, script.text)
    assert turn.calls == list(script.calls)


@pytest.mark.parametrize("read", READERS)
def test_every_cut_gives_the_unbroken_turn(stage, read):
    _, proxy, cutter = stage
    assert_recited(assert_no_cut_shows(cutter, partial(read, proxy, WEATHER())), reciter.CALLS)


def test_every_cut_gives_the_unbroken_json(stage):
    _, proxy, cutter = stage
    question = Question(MODEL, "Answer in JSON.", schema=reciter.SCHEMA)
    turn = assert_no_cut_shows(cutter, partial(by_chat, proxy, question))
    assert_recited(turn, reciter.STRUCTURED)
