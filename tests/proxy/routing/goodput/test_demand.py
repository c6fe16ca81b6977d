"""What the planner is told of the requests that routing has seen."""

from proxy.request import Timeline
from proxy.routing.settings import Targets
from tests.proxy.routing.rig import Rig, fresh


def test_a_stream_that_moves_is_one_request_with_all_of_its_output():
    rig, timeline = Rig("a1 a2", targets=Targets(2, 0.05)), Timeline(0)
    for attempts, events in enumerate((30, 70)):
        placement = rig.send(fresh(100 + timeline.output_events), attempts=attempts)
        placement.watch(timeline, lambda: False)
        timeline.output_events += events
        rig.finish(placement)
    traffic = rig.router.demand().models["m"].traffic
    assert (traffic.requests, traffic.sent, traffic.ended) == (1, 1, 1)
    assert (traffic.uncached_tokens, traffic.output_tokens) == (100, 100)
