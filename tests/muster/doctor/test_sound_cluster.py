"""One cluster with a model on each engine, behind a secret and a workers' key."""

import json

import pytest

from controlplane.store import EtcdSettings
from devengine import SIMULATED_TOKENIZER
from muster.doctor.survey import NoCluster, survey
from tests.harness import Cluster, free_port, wait_until
from tests.muster.doctor.visits import Visit, doctor

SECRET, KEY = "open sesame", "workers-key"
KEYS = ("--cluster-secret", SECRET, "--worker-api-key", KEY)
EVERY_CHECK = {"answers", "hand_off", "greedy_text", "token_counts", "kv_events"}
EVERY_CHECK |= {"predicted_hits", "resume"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("sound"), secret=SECRET) as cluster:
        cluster.by_engine = pools = {}

        def add(engine, *flags, **counts):
            flags = ("--api-key", KEY, "--block-size", 128, *flags)
            added = cluster.add_pools(
                engine=engine, model=engine, flags=flags, register=False, **counts
            )
            pools[engine] = [worker for pool in added for worker in pool]

        add("trtllm", "--max-model-len", 300, context=2)
        add("vllm", context=2)
        for engine in ("trtllm", "vllm"):  # Either role will do for these, and it saves a process.
            pools[engine][1].record["server_role"] = "GENERATION"
        add("sglang", "--dp-size", 2, context=1, generation=1)
        add("lightllm", context=1, generation=1)
        add("openai", aggregated=3)
        with_agents = [pools["vllm"][0], pools["sglang"][0], *pools["lightllm"]]
        cluster.add_agents(*with_agents, flags=("--worker-api-key", KEY))
        records = {record["url"]: record for record in cluster.etcd.records("trtllm/").values()}
        for engine in ("vllm", "sglang"):
            prefill, decode = pools[engine]
            decode.record["pairing"] = records[prefill.url]["pairing"]
        pools["openai"][2].record["state"] = "parked"
        without_agents = [worker for worker in cluster.workers if worker not in with_agents]
        for worker in without_agents:
            worker.record["tokenizer"] = "/dev/null"  # So only the proxy's flag names one.
        cluster.register(*without_agents)
        flags = ("--tokenizer", SIMULATED_TOKENIZER, "--tokens-per-block", 128)
        proxy = cluster.add_proxy(*flags, "--worker-api-key", KEY)
        wait_until(lambda: all(m["tokenizer"] for m in proxy.state()["routing"]["models"].values()))
        wait_until(lambda: len(cluster.etcd.items("muster/names/")) == len(pools))
        yield cluster


@pytest.fixture(scope="module")
def visit(cluster):
    before = cluster.etcd.items("trtllm/") | cluster.etcd.items("muster/")
    visit = Visit(cluster, *KEYS)
    assert cluster.etcd.items("trtllm/") | cluster.etcd.items("muster/") == before
    return visit


def passed(cluster, visit, engine) -> list[set[str]]:
    """For each of the engine's workers. A bridged one is known by its bridge's URL."""
    rows = [row for row in visit.report["workers"] if row["engine"] == engine]
    assert len(rows) == len(cluster.by_engine[engine])
    return [set(visit.having("ok", row["url"])) for row in rows]


def test_a_sound_cluster_has_no_fault(visit):
    assert (visit.status, visit.report["ok"], visit.report["version"]) == (0, True, 1), visit.checks
    assert all(set(checks) == EVERY_CHECK for checks in visit.checks.values())


@pytest.mark.parametrize(
    ("engine", "not_made"),
    [
        ("trtllm", [{"kv_events"}, {"kv_events"}]),
        ("vllm", [set(), {"kv_events"}]),
        ("sglang", [set(), {"kv_events", "predicted_hits"}]),
        ("lightllm", [{"kv_events"}, {"kv_events", "predicted_hits"}]),
        ("openai", [{"hand_off", "kv_events"}, {"hand_off", "kv_events"}, EVERY_CHECK]),
    ],
)
def test_every_check_that_can_be_made_passes(cluster, visit, engine, not_made):
    assert [EVERY_CHECK - checks for checks in passed(cluster, visit, engine)] == not_made


def test_events_that_are_not_read_get_advice_with_the_engines_flag(cluster, visit):
    fixes = {
        engine: visit.having("advice", cluster.by_engine[engine][1].url)["kv_events"]["fix"]
        for engine in ("vllm", "trtllm")
    }
    assert "--kv-events-config" in fixes["vllm"]
    assert "event_buffer_max_size" in fixes["trtllm"]


def test_a_parked_worker_gets_no_request(cluster, visit):
    parked = cluster.by_engine["openai"][2]
    assert visit.checks[parked.url]["answers"]["detail"] == "It is parked."
    assert parked.stats()["received"] == 0


def test_workers_get_few_requests_and_are_left_with_nothing_pinned(cluster, visit):
    cluster.assert_idle()
    for worker in cluster.workers:
        stats = worker.stats()
        assert (stats["pinned"], stats["expired"], stats["misused"]) == (0, 0, 0)
        assert stats["received"] <= 40
        assert stats["tokens_computed"] < 3000


async def test_a_wrong_secret_is_named(cluster):
    with pytest.raises(NoCluster, match="--cluster-secret"):
        await survey(EtcdSettings.parse(cluster.etcd.url), "wrong", None)


def test_no_cluster_is_an_error():
    done = doctor("--store", f"127.0.0.1:{free_port()}", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"], report["workers"]) == (1, False, [])
    assert report["error"].startswith("No cluster was found")
