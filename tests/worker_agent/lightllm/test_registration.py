"""What an agent makes of whoever dials its loopback port."""

import json
import os
import pickle

import pytest
from websockets import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from controlplane.detection import DetectionError
from tests.harness import free_port, is_listening, muster, wait_until
from worker_agent.lightllm.handshake import NIXL, V1_2, Handshake, StartArguments

ARGUMENTS = {"model_dir": "/models/m", "max_req_total_len": 100}
CLASSIC = {"node_id": 2**127, "mode": "prefill", "start_args": ARGUMENTS}
PAGED = CLASSIC | {"start_args": ARGUMENTS | {"pd_trans_mode": "nccl"}}


def refusal(port, path, *frames):
    with connect(f"ws://127.0.0.1:{port}{path}", proxy=None) as socket:
        with pytest.raises(ConnectionClosed) as closed:
            for frame in frames:
                socket.send(frame)
            while True:
                socket.recv(timeout=30)
        return closed.value.rcvd.reason


@pytest.mark.parametrize(
    ("mode", "transport", "assumed", "expected"),
    [
        ("nixl_decode", None, None, NIXL),
        ("decode", "nixl", None, V1_2),
        ("decode", None, V1_2, V1_2),
        ("decode", None, None, "may be the classic flow"),
        ("encode", "nixl", V1_2, "the run mode is 'encode'"),
    ],
)
def test_the_greeting_tells_the_protocol(mode, transport, assumed, expected):
    greeting = Handshake(mode, StartArguments(**ARGUMENTS, pd_trans_mode=transport))
    if isinstance(expected, str):
        with pytest.raises(DetectionError, match=expected):
            greeting.protocol(assumed)
    else:
        assert (greeting.protocol(assumed), greeting.role) == (expected, "generation")


def test_strangers_are_turned_away_and_an_unknown_version_ends_the_agent(etcd, spawn, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    port, engine = free_port(), f"http://127.0.0.1:{free_port()}"
    agent = spawn(muster("agent", "--etcd", etcd.url, "--url", engine, "--bridge-port", port))
    agent.wait_until(lambda: is_listening(port))
    hostile = pickle.dumps(MakesFolder())

    assert "mkdir' is not allowed" in refusal(port, "/pd_register", json.dumps(PAGED), hostile)
    assert "mkdir' is not allowed" in refusal(port, "/kv_move_status", hostile)
    assert "no valid greeting" in refusal(port, "/pd_register", hostile)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(InvalidStatus, match="403"):
        connect(f"ws://127.0.0.1:{port}/pd_register", origin="http://example.com", proxy=None)

    assert "unknown LightLLM protocol" in refusal(port, "/pd_register", json.dumps(CLASSIC))
    assert agent.wait() == 1
    assert "--bridge-protocol" in agent.log
    assert not etcd.items("trtllm/")


def test_a_worker_is_registered_for_as_long_as_its_socket_lives(cluster):
    worker = cluster.add_worker("generation", engine="lightllm")

    def new_key(old):
        return wait_until(lambda: set(cluster.etcd.items("trtllm/")) - {old}).pop()

    assert "serves one worker" in refusal(worker.bridge_port, "/pd_register", json.dumps(PAGED))
    assert cluster.etcd.get(worker.key)

    worker.process.kill()
    wait_until(lambda: not cluster.etcd.items("trtllm/"))
    worker.process.start()
    second = new_key(worker.key)

    # The worker finds its status socket dead only by losing a status, so it takes two trials.
    before = worker.stats()["received"]
    worker.agent.process.kill()
    worker.agent.process.start()
    new_key(second)
    assert worker.stats()["received"] - before >= 2
