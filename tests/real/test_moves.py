"""Streams leave a real vLLM or SGLang whose drain has a deadline."""

import pytest

from tests.harness import Cluster, wait_until
from tests.proxy.cutter import Cutter
from tests.proxy.leaving import Notice, total
from tests.proxy.sdk_turns import READERS, Question
from tests.real.clusters import add_proxy, serving
from tests.real.engines import ALONE, MODEL, START_TIMEOUT, start_sglang, start_vllm

pytestmark = pytest.mark.timeout(START_TIMEOUT + 120)

STORY = Question(MODEL, "Tell me a long story about a lighthouse.", max_tokens=16)


class ThroughAgents(Notice):
    def set_state(self, worker, state, within=None):
        orders = {"serving": "undrain?wait=30", "parked": "drain?wait=30"}
        worker.agent.post("/" + orders.get(state, f"drain?within={within}")).raise_for_status()
        revision = self.cluster.etcd.revision()
        wait_until(lambda: self.proxy.state()["revision"] >= revision)


@pytest.fixture(scope="module", params=[start_vllm, start_sglang], ids=["vllm", "sglang"])
def notice(request, weights, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("moves")) as cluster:
        workers = [request.param("aggregated", weights, cluster.logs, env=ALONE) for _ in range(2)]
        with Cutter(workers[0].url) as cutter:
            workers[0].url = cutter.url
            with serving(cluster, workers, weights):
                yield ThroughAgents(cluster, add_proxy(cluster), cutter, *workers)


@pytest.mark.parametrize("read", READERS)
def test_a_stream_moves_before_or_after_its_first_token_and_comes_out_the_same(notice, read):
    proxy = notice.proxy
    notice.after(None)
    unbroken, moves = read(proxy, STORY), total(proxy, "moves")
    assert unbroken.usage[1] == STORY.max_tokens
    for events in (0, 8):
        notice.after(events)
        assert read(proxy, STORY) == unbroken, f"after {events} events"
    assert (total(proxy, "moves") - moves, total(proxy, "worker_faults")) == (2, 0)
