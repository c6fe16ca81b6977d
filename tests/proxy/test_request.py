"""One request object lasts from admission to the end."""

from controlplane.capabilities import Engine
from proxy.budget import Account
from proxy.placement import Model
from proxy.protocol.chunks import CHAT, COMPLETIONS
from proxy.protocol.fields import raw
from proxy.request import InferenceRequest


def test_a_resume_and_a_hedge_keep_the_request_its_restrictions_and_its_place_in_the_queue():
    engines = frozenset({Engine.VLLM})
    request = InferenceRequest(b"id", Model("m"), True, Account.uncounted(), 1.0, 9.0, engines)
    sequence = request.sequence(CHAT, {"messages": raw([])})
    sequence.routing.first_asked = 2.0
    sequence.routing.avoid.add("failed")

    resumed = sequence.continued(COMPLETIONS, {"prompt": raw([1, 2])}, 5)
    hedge = sequence.hedged({"stuck"})

    for later in (resumed, hedge):
        assert later.request is request
        assert (later.routing.engines, later.routing.first_asked) == (engines, 2.0)
    assert (resumed.routing.avoid, hedge.routing.avoid) == ({"failed"}, {"failed", "stuck"})
    assert sequence.routing.avoid == {"failed"}
