import itertools

import pytest

from tests.harness import Cluster, Route, free_port, wait_until
from tests.harness.scrapes import Scrape

SECRET = "open sesame"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("metrics"), secret=SECRET) as cluster:
        cluster.add_pools(context=1, generation=2, engine="vllm")
        cluster.add_proxy()
        yield cluster


@pytest.fixture
def proxy(cluster):
    yield cluster.proxies[0]
    for worker in cluster.workers:
        worker.inject()


def growth(service, path="/metrics", prefix="muster_proxy_"):
    """A function that tells how much a metric has grown since now."""
    before = Scrape(service, path)

    def grown(name, **labels):
        earlier = sum(sample.value for sample in before.series(prefix + name, **labels))
        return Scrape(service, path).total(prefix + name, **labels) - earlier

    return grown


def test_a_stream_is_timed_from_its_arrival_and_between_its_tokens(proxy):
    grown = growth(proxy.admin)
    proxy.complete(stream=True, max_tokens=6).raise_for_status()

    assert grown("requests_total", model="simulated", status="200") == 1
    assert grown("queue_wait_seconds_count") == grown("ttft_seconds_count") == 1
    assert grown("output_events_total") == 6
    assert grown("inter_token_seconds_count") == 5
    whole = grown("ttft_seconds_sum") + grown("inter_token_seconds_sum")
    assert grown("request_duration_seconds_sum") == pytest.approx(whole)


def test_predictions_are_compared_only_where_the_engine_reports(cluster, proxy):
    prompt = list(range(100, 400))
    proxy.complete(prompt).raise_for_status()
    grown = growth(proxy.admin)
    answer = proxy.complete(prompt)
    predicted = Route.of(answer).predicted_hit
    reported = grown("reported_cached_tokens_total")
    assert predicted > 0
    assert abs(reported - predicted) < 32  # Routing does not know this engine's block size.

    mute = cluster.add_worker("aggregated", engine="openai", model="mute")
    wait_until(lambda: proxy.complete(prompt, model="mute").is_success)
    unreported = Route.of(proxy.complete(prompt, model="mute", stream=True))
    cluster.etcd.delete(mute.key)
    proxy.wait_without(mute)

    assert unreported.predicted_hit > 0
    assert grown("predicted_cached_tokens_total") == predicted + unreported.predicted_hit
    assert grown("compared_predicted_tokens_total") == predicted
    assert grown("compared_prompt_tokens_total", model="simulated") == len(prompt)


def test_retries_resumes_and_their_causes_are_counted(cluster, proxy):
    grown = growth(proxy.admin)
    upstream = growth(proxy, "/prometheus/metrics", prefix="")
    prefill, *decode = cluster.workers[:3]
    prefill.inject(status=500, times=1)
    proxy.complete().raise_for_status()
    assert grown("retries_total") == grown("worker_faults_total", role="context") == 1
    assert upstream("ctx_error_requests_total") == upstream("ctx_retry_requests_total") == 1

    decode[0].inject(cut_after=2, times=1)
    wait_until(lambda: proxy.complete(stream=True, max_tokens=8) and grown("resumes_total"))
    assert grown("resumes_total") == 1
    assert grown("worker_faults_total", role="generation", cause="cut") == 1


def test_each_refusal_counts_once_and_adds_no_label_of_the_clients(cluster, proxy):
    grown = growth(proxy.admin)
    assert proxy.post("/v1/completions", content=b"{").status_code == 400
    assert proxy.complete(n=10_000, model="made-up").status_code == 400
    assert proxy.get("/made-up").status_code == 404
    assert grown("requests_total") == grown("requests_total", model="", status="400") == 2

    cluster.workers[0].inject(status=400, times=1)
    assert proxy.complete().status_code == 400
    assert grown("requests_total") == 3
    assert "made-up" not in Scrape(proxy.admin).text


def test_a_dead_worker_shows_until_it_departs_and_then_its_series_go(cluster, proxy):
    grown = growth(proxy.admin)
    name = 'odd"id\\'
    record = cluster.workers[1].record | {"url": f"http://127.0.0.1:{free_port()}"}
    cluster.etcd.put(f"trtllm/{name}", record | {"feed_url": record["url"] + "/feeds/cache"})

    def breaker_has_tripped():
        proxy.complete().raise_for_status()
        return Scrape(proxy.admin).total("muster_proxy_worker_breaker_state", worker=name) > 0

    wait_until(breaker_has_tripped)
    assert Scrape(proxy.admin).total("muster_proxy_worker_feed_up", worker=name) == 0

    cluster.etcd.delete(f"trtllm/{name}")
    wait_until(lambda: "odd" not in Scrape(proxy.admin).text)
    assert grown("departures_total") == 1


def test_the_public_port_has_tensorrt_llms_names_and_buckets(proxy):
    grown = growth(proxy, "/prometheus/metrics", prefix="")
    proxy.complete(stream=True).raise_for_status()
    proxy.complete().raise_for_status()
    proxy.post("/v1/completions", content=b"{")

    expected = {
        "total_requests_total": 3,
        "stream_requests_total": 1,
        "nonstream_requests_total": 2,
        "validation_exceptions_total": 1,
        "http_exceptions_total": 0,
        "internal_errors_total": 0,
        "total_responses_total": 2,
        "queue_latency_seconds_count": 2,
        "ctx_first_token_latency_seconds_count": 0,
        "ctx_per_token_latency_seconds_count": 0,
        "gen_first_token_latency_seconds_count": 1,
        "gen_per_token_latency_seconds_count": 3,
    }
    for leg in ("ctx", "gen"):
        expected |= {f"{leg}_{kind}_requests_total": 2 for kind in ("total", "completed")}
        expected |= {f"{leg}_{kind}_requests_total": 0 for kind in ("error", "retry")}
        expected[f"{leg}_complete_latency_seconds_count"] = 2
    assert {name: grown(name) for name in expected} == expected
    assert grown("gen_complete_latency_seconds_bucket", le="1920.0") == 2
    assert grown("queue_latency_seconds_bucket", le="2560.0") == 2
    assert "simulated" not in Scrape(proxy, "/prometheus/metrics").text


def test_the_admin_ports_metrics_need_the_secret(proxy):
    assert proxy.admin.get("/metrics", headers={}).status_code == 401
    assert proxy.get("/metrics").status_code == 404


def test_losing_etcd_shows_as_staleness(cluster, proxy):
    def staleness():
        return Scrape(proxy.admin).total("muster_proxy_store_stale_seconds")

    assert staleness() == 0
    cluster.etcd.stop()
    wait_until(lambda: staleness() > 0)
    cluster.etcd.start()
    wait_until(lambda: staleness() == 0)


def test_the_monitor_counts_lost_events_of_workers_without_an_agent(cluster):
    monitor = cluster.add_monitor()
    flags, record = ["--kv-event-buffer", 1], {"source": "stock"}
    worker = cluster.add_worker("aggregated", model="stock", flags=flags, record=record)
    first_tokens = itertools.count(100)

    def gaps_after_more_events():
        prompt = [next(first_tokens) % 400] * 64
        worker.post("/v1/completions", {"model": "stock", "prompt": prompt}).raise_for_status()
        return Scrape(monitor).total("muster_monitor_kv_event_gaps_total")

    wait_until(gaps_after_more_events)
    wait_until(lambda: Scrape(monitor).total("muster_monitor_load_feeds") == 1)
