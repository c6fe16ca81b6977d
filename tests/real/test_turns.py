"""Agents' turns on real vLLM and SGLang, with their own parsers, broken at every event."""

import re
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.harness import Cluster
from tests.harness.scrapes import Scrape
from tests.proxy.cutter import Cutter
from tests.proxy.sdk_turns import READERS, Question, assert_no_cut_shows, by_chat
from tests.real import reciter
from tests.real.clusters import add_proxy, serving
from tests.real.engines import MODEL, START_TIMEOUT

pytestmark = pytest.mark.timeout(START_TIMEOUT + 120)

ENGINES = ["vllm", "sglang"]
WEATHER = Question(MODEL, "What is the weather, and the time?", reciter.TOOLS)


@pytest.fixture(scope="module", params=ENGINES)
def stage(request, tmp_path_factory):
    """A pair, with a cutter before its decode instance."""
    with Cluster(tmp_path_factory.mktemp(request.param)) as cluster:
        roles = ("context", "generation")
        workers = [reciter.start(request.param, role, cluster.logs) for role in roles]
        with Cutter(workers[1].url) as cutter:
            workers[1].url = cutter.url
            with serving(cluster, workers, reciter.weights()):
                yield SimpleNamespace(
                    engine=request.param, cluster=cluster, proxy=add_proxy(cluster), cutter=cutter
                )


def reader(stage, read, question, proxy=None):
    def read_turn():
        turn = read(proxy or stage.proxy, question)
        # SGLang drops the line break before a call whenever both come in one step, cut or not.
        return replace(turn, text=turn.text.rstrip()) if stage.engine == "sglang" else turn

    return read_turn


def assert_recited(turn, script):
    assert (turn.reasoning.strip(), turn.text.strip()) == (script.reasoning, script.text)
    assert turn.calls == list(script.calls)


@pytest.mark.parametrize("read", READERS)
def test_every_cut_gives_the_unbroken_turn(stage, read):
    turn = assert_no_cut_shows(stage.cutter, reader(stage, read, WEATHER))
    assert_recited(turn, reciter.CALLS)
    # The model would recite the same if it were asked again, so see that it went on instead.
    stage.cutter.cut_after(len(stage.cutter.streams[0]) - 5)
    read(stage.proxy, WEATHER)
    assert "weather and" not in "".join(map(reasoning_in, stage.cutter.streams[1]))


def reasoning_in(event):
    return "".join(re.findall(r'"reasoning(?:_content)?": ?"([^"]*)"', event)[:1])


def test_and_the_unbroken_json(stage):
    question = Question(MODEL, "Answer in JSON.", schema=reciter.SCHEMA)
    turn = assert_no_cut_shows(stage.cutter, reader(stage, by_chat, question))
    assert_recited(turn, reciter.STRUCTURED)


def test_and_so_without_holding_calls(stage):
    proxy = add_proxy(stage.cluster, "--no-hold-tool-calls")
    turn = assert_no_cut_shows(stage.cutter, reader(stage, by_chat, WEATHER, proxy))
    assert_recited(turn, reciter.CALLS)


def test_every_api_finishes_its_turn_when_the_decode_instance_is_killed(stage):
    """It is the only one, so the turns wait for its restart. This must be the stage's last test."""
    stage.cutter.cut_after()
    unbroken = [reader(stage, read, WEATHER)() for read in READERS]
    proxy, victim = add_proxy(stage.cluster), stage.cluster.workers[1]
    for read, expected in zip(READERS, unbroken, strict=True):
        killed = []

        def kill_once(killed=killed):
            if not killed:
                killed.append(victim.process.kill())
                victim.process.start()

        assert reader(stage, read, replace(WEATHER, on_text=kill_once), proxy)() == expected
    assert Scrape(proxy.admin).total("muster_proxy_resumes_total") == len(READERS)
