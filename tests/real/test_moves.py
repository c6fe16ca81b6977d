"""Agents' turns leave a real vLLM or SGLang whose drain has a deadline."""

from types import SimpleNamespace

import pytest

from tests.harness import Cluster, wait_until
from tests.proxy.cutter import Cutter
from tests.proxy.leaving import Notice, total
from tests.proxy.sdk_turns import READERS
from tests.real import reciter
from tests.real.clusters import add_proxy, serving
from tests.real.engines import START_TIMEOUT
from tests.real.test_turns import ENGINES, WEATHER, assert_recited, reader

pytestmark = pytest.mark.timeout(START_TIMEOUT + 120)


class ThroughAgents(Notice):
    def set_state(self, worker, state, within=None):
        orders = {"serving": "undrain?wait=30", "parked": "drain?wait=30"}
        worker.agent.post("/" + orders.get(state, f"drain?within={within}")).raise_for_status()
        revision = self.cluster.etcd.revision()
        wait_until(lambda: self.proxy.state()["revision"] >= revision)


@pytest.fixture(scope="module", params=ENGINES)
def stage(request, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp(request.param)) as cluster:
        workers = [reciter.start(request.param, "aggregated", cluster.logs) for _ in range(2)]
        with Cutter(workers[0].url) as cutter:
            workers[0].url = cutter.url
            with serving(cluster, workers, reciter.weights()):
                proxy = add_proxy(cluster)
                notice = ThroughAgents(cluster, proxy, cutter, *workers)
                yield SimpleNamespace(engine=request.param, proxy=proxy, notice=notice)


@pytest.mark.parametrize("read", READERS)
def test_a_turn_moves_at_any_point_and_comes_out_the_same(stage, read):
    notice, read_turn = stage.notice, reader(stage, read, WEATHER)
    notice.after(None)
    assert_recited(unbroken := read_turn(), reciter.CALLS)
    places, moves = range(0, len(notice.cutter.streams[0]) - 4, 4), total(stage.proxy, "moves")
    for place in places:
        notice.after(place)
        assert read_turn() == unbroken, f"after {place} events"
    print(f"{len(places)} moves gave the unbroken turn")
    assert total(stage.proxy, "moves") - moves == len(places)
    assert total(stage.proxy, "worker_faults") == 0
