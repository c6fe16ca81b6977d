"""sglang-router's command line."""

from devengine.simulated import expected_text
from tests.harness import Route
from tests.proxy.compat.launch import wait_for_addresses


def test_sglang_workers_as_their_users_list_them(launch, cluster):
    contexts, (decode,) = cluster.add_pools(
        context=3, generation=1, engine="sglang", register=False
    )
    proxy = launch.from_flags(
        "--pd-disaggregation",
        *("--prefill", contexts[0].url, contexts[0].record["bootstrap_port"]),
        *("--prefill", contexts[1].url, "none"),
        *("--prefill", contexts[2].url),
        *("--decode", decode.url),
        *("--policy", "cache_aware", "--prefill-policy", "round_robin"),
        *("--log-level", "warn", "--max-concurrent-requests", -1),
    )
    proxy.wait_healthy()
    wait_for_addresses(proxy, *contexts, decode)
    answers = [proxy.complete("Hello") for _ in contexts]
    assert {answer.json()["choices"][0]["text"] for answer in answers} == {
        expected_text("Hello", 4)
    }
    assert len({Route.of(answer).context for answer in answers}) == 3
    assert proxy.get("/readiness").status_code == proxy.get("/liveness").status_code == 200


def test_engines_and_models_are_detected(launch, cluster):
    prefill, decode = cluster.add_pair("vllm", model="paired", register=False)
    plain = cluster.add_workers("aggregated", 2, engine="openai", model="plain", register=False)
    proxy = launch.from_flags(
        *("--worker-urls", plain[0].url, plain[1].url),
        *("--prefill", prefill.url, "--decode", decode.url),
    )
    wait_for_addresses(proxy, prefill, decode, *plain)
    assert Route.of(proxy.complete(model="paired")).context
    assert "kv_transfer_params" in decode.stats()["requests"][0]["body"]
    assert Route.of(proxy.complete(model="plain")).aggregated
    assert proxy.complete(model="another").status_code == 404


def test_workers_listed_under_the_wrong_role_are_named_and_not_used(launch, cluster):
    prefill, decode = cluster.add_pair("sglang", register=False)
    proxy = launch.from_flags("--prefill", decode.url, "--decode", prefill.url)
    proxy.process.wait_for_log(f"{prefill.url} is listed as generation, but was started as context")
    assert proxy.get("/health").status_code == 503
