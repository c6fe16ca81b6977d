"""Real agents finish a task through a real pair, while the decode instance is killed under them."""

import pytest

from tests.clients import tasks
from tests.clients.isolation import require_namespaces
from tests.clients.tasks import Outcome, run_through_a_kill
from tests.harness import Cluster, wait_until
from tests.real import reciter
from tests.real.clusters import add_proxy, serving
from tests.real.engines import MODEL, START_TIMEOUT

pytestmark = pytest.mark.timeout(3 * START_TIMEOUT)

# The Agents SDK's tools are strict, and SGLang's llguidance backend fails on such tools here.
FLAGS = {"vllm": (), "sglang": ("--grammar-backend", "xgrammar")}


@pytest.fixture(scope="module", params=FLAGS)
def cluster(request, tmp_path_factory):
    require_namespaces()
    with Cluster(tmp_path_factory.mktemp(request.param)) as cluster:
        flags = FLAGS[request.param]
        roles = ("context", "generation", "generation")
        workers = [reciter.start(request.param, role, cluster.logs, *flags) for role in roles]
        with serving(cluster, workers, reciter.weights()):
            add_proxy(cluster)
            yield cluster


@pytest.fixture
def decoders(cluster):
    """Both are serving, the one that the last test killed included."""
    _, *decoders = cluster.workers
    for worker in decoders:
        if not worker.process.running:
            cluster.proxies[0].wait_without(worker)
            worker.process.start()
            worker.wait_healthy(START_TIMEOUT)
            worker.agent.wait_healthy()
            worker.id = wait_until(lambda w=worker: w.agent.get("/health").json()["worker"])
    cluster.proxies[0].wait_for(*decoders)
    return decoders


def assert_recited(outcome: Outcome, first: reciter.Turn):
    """All but the arguments, since SGLang's grammar for strict tools puts the reciter off those."""
    turns = (first, reciter.AFTER_RESULT)
    assert outcome.reasoning == [turn.reasoning for turn in turns]
    assert outcome.texts == [turn.text for turn in turns]
    assert [name for name, _ in outcome.calls] == [name for name, _ in first.calls]


@pytest.mark.parametrize("task", [tasks.agents_sdk, tasks.anthropic_loop])
def test_an_sdk_runs_each_tool_once_and_finishes(cluster, decoders, tmp_path, task):
    outcome = run_through_a_kill(task, MODEL, tmp_path, cluster.proxies[0], decoders)
    assert_recited(outcome, reciter.CALLS)


def test_codex_writes_a_file_and_finishes(cluster, decoders, tmp_path):
    outcome = run_through_a_kill(tasks.codex, MODEL, tmp_path, cluster.proxies[0], decoders)
    assert_recited(outcome, reciter.SHELL)
    assert (tmp_path / "work/hello.txt").read_text() == "hello\n"
