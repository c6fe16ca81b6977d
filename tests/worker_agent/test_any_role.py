"""Agents with `--role any`, and what operators are told of their workers."""

import json
import subprocess

import pytest

from controlplane.capabilities import Engine
from controlplane.detection import Hints, detect
from controlplane.net.serving import control_client
from controlplane.overview.models import worker_troubles
from controlplane.workers import Role, Worker
from tests.harness import muster
from tests.muster.doctor.visits import Visit


def run(*arguments):
    return subprocess.run(muster(*arguments), capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("flags", "pinned"), [(("--release", "early"), 0), (("--internal-request-auth-key", "k"), 1)]
)
async def test_tensorrt_llm_passes_without_request_ids_and_with_signing(cluster, flags, pinned):
    worker = cluster.add_worker("any", flags=flags, register=False)
    async with control_client(None) as client:
        assert (await detect(client, worker.url, None, Hints(any_role=True))).any_role
    assert (worker.stats()["pinned"], worker.stats()["misused"]) == (pinned, 0)


def test_sound_workers_are_tried_both_ways_and_one_that_fails_the_check_is_explained(cluster):
    sound = cluster.add_workers("any", 2, register=False)
    # Like TensorRT-LLM with its overlap scheduler, it refuses to prefill.
    unfit = cluster.add_worker("generation", flags=("--release", "mid"), register=False)
    cluster.add_agents(*sound, unfit, flags=("--role", "any"))
    proxy = cluster.add_proxy()

    records = [json.loads(cluster.etcd.get(worker.key)) for worker in (*sound, unfit)]
    assert [record["server_role"] for record in records] == ["AGGREGATED"] * 3
    assert [record["any_role"] for record in records] == [True, True, False]
    pools = proxy.get("/cluster_info").json()["current_workers"]
    assert [worker["role"] for worker in pools["generation_servers"]] == [1, 1]

    status, visit = run("status", "--etcd", cluster.etcd.url).stdout, Visit(cluster)
    assert all(f"{worker.id}  any " in status for worker in sound)
    faults = visit.having("fault", unfit.url)
    for told in (unfit.agent.process.log, status, faults["hand_off"]["detail"]):
        assert "when overlap is enabled" in told
    for worker, other in (sound, sound[::-1]):
        assert not visit.having("fault", worker.url)
        detail = visit.having("ok", worker.url)["hand_off"]["detail"]
        assert f"To {other.url}" in detail
        assert f"From {other.url}" in detail
        assert visit.having("ok", worker.url)["resume"]["detail"].count("A cut chat") == 1


def test_an_engine_with_fixed_roles_is_refused_before_it_is_started():
    done = run("agent", "--url", "http://127.0.0.1:1", "--engine", "sglang", "--role", "Any")
    assert done.returncode == 1
    assert "this sglang server keeps the role" in done.stderr


def test_status_warns_of_one_that_can_pair_with_none_of_the_others():
    shared = {"url": "http://a:1", "role": Role.AGGREGATED, "any_role": True, "engine": Engine.VLLM}
    workers = [Worker(id=name, pairing=name[0], **shared) for name in ("x1", "x2", "y")]
    assert list(worker_troubles(workers[:1])) == []
    [(worker_id, trouble)] = worker_troubles(workers)
    assert (worker_id, trouble.partition(" (")[0]) == ("y", "no any-role worker can be its partner")
