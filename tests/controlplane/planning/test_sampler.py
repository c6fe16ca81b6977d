"""What the proxies' totals say of a model's demand, and when they say too little."""

from controlplane.feeds.demand import Demand, ModelDemand, Traffic
from controlplane.planning.sampler import Sampler


def sample_of(*reports, model="m", others=()):
    """Each report is one proxy's, whose totals were 0 at the sample before."""
    sampler = Sampler()
    for each in ([report()] * len(reports), reports):
        sampler.note({str(n): Demand(models={model: r}) for n, r in enumerate(each)}, 5, None)
    return sampler.sample(model, {name: {} for name in (model, *others)})


def report(unready_reason=None, **traffic):
    return ModelDemand(ttft_target=1, unready_reason=unready_reason, traffic=Traffic(**traffic))


def test_a_proxy_that_cannot_serve_the_model_does_not_hide_the_demand_of_the_others():
    sample = sample_of(report("it has no generation worker"), report(requests=9))
    assert (sample.demand.unready_reason, sample.demand.traffic.requests) == (None, 9)
    assert "cannot serve" in sample.missing


def test_the_demand_on_workers_that_serve_every_model_is_not_known():
    assert sample_of(report(), model="").missing is None
    assert "name no model" in sample_of(report(), model="", others=["m"]).missing


def test_a_repeat_is_demand_only_if_its_first_try_was_not():
    served = report(requests=2, prompt_tokens=200, repeats=8, sent=10, sent_tokens=1000)
    traffic = sample_of(served).demand.traffic
    assert (traffic.requests, traffic.prompt_tokens) == (10, 1000)
    assert sample_of(served, report(requests=8, decode_refusals=8)).demand.traffic.requests == 10
