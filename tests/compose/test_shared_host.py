"""workers.py and each engine's own file, with the devengine in the engine's place."""

import json
import os
import random
import re
import secrets
import shlex
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import docker
import pytest

from devengine import SIMULATED_TOKENIZER
from devengine.simulated import expected_text
from tests.compose.stack import FOLDER, ROOT, Stack
from tests.harness import Cluster, Route, free_ports, http, muster, wait_until
from tests.proxy.streams import await_first_token, finish_stream, open_request

pytestmark = pytest.mark.timeout(900)  # The first test also waits for the images to be built.

SECRET = "not-a-secret"
MODEL = str(SIMULATED_TOKENIZER)  # Proxies load a model's tokenizer by its name.
GPUS = 4


class Host:
    """A host with four GPUs, at a loopback address of its own."""

    def __init__(self, folder, first_port, engine, **settings):
        self.project = f"muster-test-{secrets.token_hex(4)}"
        self.address = f"127.{random.randrange(1, 255)}.{random.randrange(255)}.1"
        self.first_port = first_port
        self.env_file = folder / ".env"
        usual = {
            "COMPOSE_FILE": f"worker-{engine}.yaml:{ROOT / 'tests/compose/no-gpu.yaml'}",
            "COMPOSE_PROJECT_NAME": self.project,
            "NODE_ADDRESS": self.address,
            "FIRST_PORT": first_port,
            "MUSTER_ETCD": "http://127.0.0.1:2379",
            "MUSTER_CLUSTER_SECRET": SECRET,
            "MODEL": MODEL,
            "MODEL_DIR": MODEL,
            "MODELS": folder,
            "STAND_IN": engine,
        }
        lines = (f"{name}={value}\n" for name, value in (usual | settings).items())
        self.env_file.write_text("".join(lines))
        (folder / "nvidia-smi").write_text(f"#!/bin/sh\nseq 0 {GPUS - 1}\n")
        (folder / "nvidia-smi").chmod(0o755)
        path = f"{folder}:{os.environ['PATH']}"
        self.env = os.environ | {"COMPOSE_ENV_FILES": str(self.env_file), "PATH": path}
        self._docker = docker.from_env()

    def attempt(self, *arguments):
        command = [FOLDER / "workers.py", *arguments]
        return subprocess.run(command, env=self.env, capture_output=True, text=True, check=False)

    def workers(self, *arguments) -> str:
        done = self.attempt(*arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def refusal(self, *arguments) -> str:
        done = self.attempt(*arguments)
        assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
        return done.stderr

    def containers(self, service=None) -> list:
        labels = [f"muster.host={self.address}"]
        labels += [f"com.docker.compose.service={service}"] if service else []
        return self._docker.containers.list(all=True, filters={"label": labels})

    def close(self):
        with closing(self._docker):
            for container in self.containers():
                print(container.name, container.logs(tail=20).decode())  # Shown on a failure.
                container.remove(force=True)


@pytest.fixture(scope="module")
def first_port():
    return free_ports(100 * GPUS)[0]


@pytest.fixture
def host(tmp_path, first_port, request):
    def make(engine, **settings):
        made = Host(tmp_path, first_port, engine, **settings)
        request.addfinalizer(made.close)
        return made

    return make


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path, secret=SECRET) as cluster:
        yield cluster


def records(cluster) -> dict[str, dict]:
    """By the worker's GPUs."""
    found = cluster.etcd.records("trtllm/").items()
    return {record["labels"]["gpus"]: record | {"id": key} for key, record in found}


@pytest.mark.parametrize(
    ("engine", "third"),
    [("trtllm", "any"), ("vllm", "any"), ("sglang", "aggregated"), ("lightllm", "aggregated")],
)
def test_three_roles_share_a_host_and_one_is_drained(host, images, cluster, engine, third):
    image = images["MUSTER_IMAGE"]
    gpus = host(engine, MUSTER_ETCD=cluster.etcd.url, ENGINE_IMAGE=image, **images)
    proxy = cluster.add_proxy(
        "--router", "kv_cache_aware", "--max-retries", 0, "--no-resume-streams"
    )
    monitor = cluster.add_monitor()

    gpus.workers("start", "prefill:0", "decode:1,3")
    wait_until(lambda: len(proxy.worker_ids()) == 2, "the pair to join", timeout=90)
    prefill, decode = records(cluster)["0"], records(cluster)["1,3"]
    assert (prefill["server_role"], decode["server_role"]) == ("CONTEXT", "GENERATION")
    assert "instance" not in prefill["labels"]  # An autoscaler would take it for its own.
    answer = proxy.complete("Hello", model=MODEL, temperature=0)
    assert answer.json()["choices"][0]["text"] == expected_text("Hello", 4)
    assert (Route.of(answer).context, Route.of(answer).generation) == (prefill["id"], decode["id"])
    if engine != "lightllm":  # Which has no KV events.
        prompt = list(range(100, 300))
        proxy.complete(prompt, model=MODEL).raise_for_status()
        feed = lambda: proxy.state()["routing"]["workers"][prefill["id"]]  # noqa: E731
        wait_until(lambda: feed()["feed"] == "live" and feed()["ranks"][0]["cached_blocks"])

    gpus.workers("start", third, "--name", "third")
    wait_until(lambda: len(proxy.worker_ids()) == 3, "the third to join", timeout=90)
    last = records(cluster)["2"]
    assert (last["labels"]["instance"], last["server_role"]) == ("third", "AGGREGATED")
    assert last.get("any_role", False) is (third == "any")
    assert {each.logs().decode().splitlines()[0] for each in gpus.containers("engine")} == {
        "1 ranks on GPUs 0",
        "2 ranks on GPUs 1,3",
        "1 ranks on GPUs 2",
    }
    assert [each.attrs["RestartCount"] for each in gpus.containers()] == [0] * 6

    agents = [f"{gpus.address}:{gpus.first_port + 100 * gpu + 1}" for gpu in range(3)]
    wait_until(lambda: monitor.get("/agents").json() == [{"targets": agents}])
    for agent in agents:
        assert (
            "muster_agent_" in http().get(f"http://{agent}/metrics", headers=monitor.headers).text
        )

    gpus.workers("stop", "third")
    flowing = open_request(proxy, "Hello", model=MODEL, stream=True, max_tokens=300)
    await_first_token(flowing)
    gpus.workers("stop", "3")
    assert finish_stream(flowing).text() == expected_text("Hello", 300)
    assert list(records(cluster)) == ["0"]
    assert [row.split()[:2] for row in gpus.workers("list").splitlines()[1:]] == [["0", "prefill"]]


def test_starts_at_the_same_time_get_different_gpus_and_a_second_changes_nothing(
    host, images, etcd
):
    gpus = host("node", COMPOSE_FILE="worker-node.yaml", MUSTER_ETCD=etcd.url, TP=2, **images)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: gpus.workers("start", "decode", "--name", name), "ab"))
    before = set(gpus.containers())
    assert {each.labels["muster.gpus"] for each in before} == {"0,1", "2,3"}

    gpus.workers("start", "generation:0-1")
    assert "GPU 1 is taken by" in gpus.refusal("start", "prefill:1")
    assert set(gpus.containers()) == before

    gpus.workers("stop", "--all")
    assert not gpus.containers()
    assert "No worker" in gpus.attempt("stop", "a").stderr


def test_an_autoscaler_starts_and_stops_workers_with_it(host, images, cluster, spawn):
    gpus = host("node", COMPOSE_FILE="worker-node.yaml", MUSTER_ETCD=cluster.etcd.url, **images)
    cluster.add_monitor()

    def autoscale(size):
        script = shlex.quote(str(FOLDER / "workers.py"))
        flags = (
            *("--etcd", cluster.etcd.url, "--cluster-secret", SECRET, "--model=simulated"),
            *("--role=decode", "--min", size, "--max", size),
            f"--start-command={script} start {{role}} --name {{instance}}",
            f"--stop-command={script} stop {{instance}}",
        )
        return spawn(muster("autoscale", *flags), env=gpus.env)

    growing = autoscale(2)
    wait_until(lambda: growing.log.count(" serves on ") == 2, timeout=180)
    assert growing.terminate() == 0
    shrinking = autoscale(1)
    wait_until(lambda: "has stopped" in shrinking.log, timeout=120)
    [kept] = records(cluster).values()
    assert kept["state"] == "serving"
    assert {each.labels["muster.name"] for each in gpus.containers()} == {
        kept["labels"]["instance"]
    }


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({}, "has no role any, only"),
        ({"COMPOSE_FILE": "control-node.yaml"}, "must begin with one of the worker-"),
        ({"NODE_ADDRESS": ""}, "set NODE_ADDRESS in"),
        ({"HOST_GPUS": "all"}, "'all' is not GPUs' numbers.* HOST_GPUS"),
    ],
)
def test_a_mistake_is_named_before_any_worker_starts(host, settings, error):
    gpus = host("sglang", **settings)
    assert re.search(error, gpus.refusal("start", "prefill:0", "any:1"))
    assert not gpus.containers()


def test_so_is_a_port_that_is_taken(host):
    gpus = host("vllm")
    with socket.create_server((gpus.address, gpus.first_port + 120)):
        assert f"port {gpus.first_port + 120}" in gpus.refusal("start", "prefill:0", "decode:1")
    assert not gpus.containers()


def test_a_worker_that_cannot_start_leaves_its_gpus_free(host, images, tmp_path):
    broken = tmp_path / "broken.yaml"
    broken.write_text(json.dumps({"services": {"engine": {"user": "no-such-user"}}}))
    gpus = host("node", COMPOSE_FILE=f"worker-node.yaml:{broken}", **images)
    assert "no-such-user" in gpus.refusal("start", "decode")
    assert not gpus.containers()


def test_a_worker_that_has_the_whole_host_is_in_the_way(host, images, etcd, tmp_path):
    gpus = host("node", COMPOSE_FILE="worker-node.yaml", MUSTER_ETCD=etcd.url, **images)
    settings = {"NODE_ADDRESS": gpus.address, "MUSTER_ETCD": etcd.url, "ROLE": "decode"}
    with Stack(
        "worker-node.yaml", tmp_path, MUSTER_CLUSTER_SECRET=SECRET, **settings, **images
    ) as whole:
        whole.run("up", "--detach", "engine")
        with gpus.env_file.open("a") as file:
            file.write(f"COMPOSE_PROJECT_NAME={whole.project}\n")
        assert "has all of the GPUs" in gpus.refusal("start", "prefill:0")
