"""What `docker compose config` makes of each file."""

import re

import pytest
import yaml

from controlplane.registry.drain import DRAIN_TIMEOUT
from muster.commands.agent import command as agent_command
from proxy.app.settings import SHUTDOWN_DELAY, SHUTDOWN_TIMEOUT
from tests.compose.stack import Stack

WORKER_HOST = {
    "NODE_ADDRESS": "127.0.0.7",
    "MUSTER_ETCD": "http://127.0.0.1:2379",
    "MUSTER_CLUSTER_SECRET": "not-a-secret",
    "ROLE": "prefill",
    "KV_ROLE": "kv_producer",
    "MODEL": "some/model",
    "MODEL_DIR": "/models/some-model",
}


def seconds(duration: str) -> int:
    minutes, rest = duration.split("m")
    return int(minutes) * 60 + int(rest.removesuffix("s"))


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    return Stack("compose.yaml", tmp_path_factory.mktemp("config")).config()["services"]


def test_only_the_balancer_and_the_dashboard_are_published(services):
    published = {
        (name, port["host_ip"])
        for name, service in services.items()
        for port in service.get("ports", [])
    }
    assert published == {("balancer", "127.0.0.1"), ("monitor", "127.0.0.1")}


def test_etcd_compacts_its_history_on_one_host_and_on_several(services, tmp_path):
    control = Stack("control-node.yaml", tmp_path, **WORKER_HOST).config()["services"]
    for etcd in (services["etcd-1"], control["etcd"]):
        assert etcd["environment"]["ETCD_AUTO_COMPACTION_RETENTION"] == "1h"


def test_grace_periods_outlast_draining(services):
    assert seconds(services["proxy"]["stop_grace_period"]) > SHUTDOWN_DELAY + SHUTDOWN_TIMEOUT
    assert seconds(services["context"]["stop_grace_period"]) > DRAIN_TIMEOUT
    assert seconds(services["generation"]["stop_grace_period"]) > DRAIN_TIMEOUT


@pytest.mark.parametrize("file", ["compose.yaml", "control-node.yaml"])
def test_a_target_reaches_every_proxy_and_one_that_is_not_set_is_none(file, tmp_path):
    config = Stack(file, tmp_path, **WORKER_HOST, MUSTER_TTFT_TARGET="2").config()
    proxies = [each for name, each in config["services"].items() if name.startswith("proxy")]
    settings = [each["environment"] for each in proxies]
    assert {(s["MUSTER_TTFT_TARGET"], s["MUSTER_ITL_TARGET"]) for s in settings} == {("2", "")}


def test_workers_of_any_role_wait_to_be_scaled_up(services):
    assert services["any"]["environment"]["MUSTER_ROLE"] == "any"
    assert services["any"]["deploy"]["replicas"] == 0


@pytest.mark.parametrize("engine", ["trtllm", "sglang", "vllm", "lightllm"])
def test_a_gpu_example_is_valid_and_its_agent_finds_its_engine(engine, tmp_path):
    services = Stack(f"worker-{engine}.yaml", tmp_path, **WORKER_HOST).config()["services"]
    settings = services["agent"]["environment"]

    assert {"--host=127.0.0.7", "--port=8001"} <= set(services["engine"]["command"])
    assert settings["MUSTER_URL"] == "http://127.0.0.7:8001"
    assert set(settings) <= {option.envvar for option in agent_command.params}


@pytest.mark.parametrize(
    ("engine", "ports"),
    [("sglang", {8998, 5557, 5657}), ("vllm", {5600, 5557, 5657}), ("lightllm", {1212, 8201})],
)
def test_a_single_worker_has_every_gpu_and_the_manuals_ports(engine, ports, tmp_path):
    services = Stack(f"worker-{engine}.yaml", tmp_path, **WORKER_HOST).config()["services"]
    [devices] = services["engine"]["deploy"]["resources"]["reservations"]["devices"]
    told = str([(each["command"], each["environment"]) for each in services.values()])

    assert devices["count"] == -1
    assert "CUDA_VISIBLE_DEVICES" not in told
    assert ports | {8001, 8200} <= set(map(int, re.findall(r"\d+", told)))


@pytest.mark.parametrize("role", ["prefill", "context", "decode", "generation", "any"])
def test_a_trtllm_worker_overlaps_only_if_it_does_not_prefill(role, tmp_path):
    config = Stack("worker-trtllm.yaml", tmp_path, **WORKER_HOST | {"ROLE": role}).config()
    engine = config["services"]["engine"]
    [mounted] = engine["configs"]
    options = yaml.safe_load(config["configs"][mounted["source"]]["content"])

    assert f"--extra_llm_api_options={mounted['target']}" in engine["command"]
    assert options.get("disable_overlap_scheduler", False) is (role not in ("decode", "generation"))
    assert options["cache_transceiver_config"]["kv_transfer_timeout_ms"] > 0
    assert engine["ulimits"] == {"memlock": -1, "stack": 64 << 20}


@pytest.mark.parametrize("missing", ["NODE_ADDRESS", "MUSTER_ETCD", "MUSTER_CLUSTER_SECRET"])
def test_a_missing_setting_is_named(missing, tmp_path):
    stack = Stack("worker-node.yaml", tmp_path, **WORKER_HOST | {missing: ""})
    with pytest.raises(AssertionError, match=f"{missing}.*set it in .env"):
        stack.config()
