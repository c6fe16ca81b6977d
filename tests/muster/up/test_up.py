import json
import re
import shlex
import signal
import socket
import subprocess
from pathlib import Path
from unittest import mock

import pytest
from click.testing import CliRunner

from devengine.simulated import expected_text
from muster.cli import main
from muster.flags.default_store import announced
from tests.harness import Route, free_port, http, is_listening, muster, wait_until
from tests.muster.up.local import Up


def assert_serves(up):
    response = up.post("/v1/completions", {"model": "simulated", "prompt": "Hi", "max_tokens": 8})
    assert response.json()["choices"][0]["text"] == expected_text("Hi", 8)
    return Route.of(response)


def plain_status():
    with mock.patch("muster.logs.configure"):
        return json.loads(CliRunner().invoke(main, ["status", "--json"]).stdout)


def suggestion(printed):
    """The address and the body of the request that a new user is told to try."""
    _, url, _, _, _, body = shlex.split(re.search(r"curl .*\n.*", printed)[0].replace("\\\n", ""))
    return url, json.loads(body)


def test_with_tool_calls_what_it_prints_gets_reasoning_and_a_call(tmp_path):
    with Up(tmp_path, "--tool-calls", "--proxies", 1) as up:
        url, request = suggestion(up.process.log)
        [choice] = http().post(url, json=request).json()["choices"]
        assert choice["finish_reason"] == "tool_calls"
        assert choice["message"]["reasoning_content"]
        assert choice["message"]["tool_calls"][0]["function"]["name"] == "look_up"


def test_what_it_prints_works_and_ctrl_c_leaves_nothing_behind(tmp_path, usual_port):
    dashboard = free_port()
    with Up(tmp_path, "--simulated", "--dashboard-port", dashboard) as up:
        printed = up.process.log
        url, request = suggestion(printed)
        answer = http().post(url, json=request).json()["choices"][0]["message"]["content"]
        assert answer == expected_text(request["messages"], request["max_tokens"])
        assert f"Dashboard  http://127.0.0.1:{dashboard}/" in printed
        assert http().get(f"http://127.0.0.1:{dashboard}/").status_code == 200
        assert plain_status()["ready"]

        assert up.stop(signal.SIGINT) == 0
        assert not is_listening(up.port)
        assert not Path(re.search(r"Logs +(\S+)", printed)[1]).exists()


@pytest.mark.parametrize(
    ("engine", "stop"),
    [
        ("sglang", signal.SIGTERM),
        ("vllm", signal.SIGHUP),
        ("lightllm", signal.SIGINT),
        ("openai", signal.SIGKILL),
    ],
)
def test_each_engine_serves_and_no_signal_leaves_a_process(tmp_path, engine, stop):
    flags = ("--simulated", "--engine", engine, "--proxies", 1)
    with Up(tmp_path, *flags) as up:
        route = assert_serves(up)
        assert bool(route.context) == (engine != "openai")
        assert len(announced()) == 1
        up.stop(stop)
        assert announced() == []


def test_it_makes_do_without_etcd_or_the_model_and_says_so(tmp_path, usual_port):
    bare = {"PATH": str(tmp_path), "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    with Up(tmp_path, "--proxies", 1, env=bare) as up:
        assert "etcd is not installed" in up.process.log
        assert "Using the simulated model" in up.process.log
        assert_serves(up)
        assert plain_status()["ready"]
        program = shlex.split(re.search(r"Status +(.*)", up.process.log)[1])[0]
        assert Path(program).is_file(), "`muster` is not on this PATH"


def test_variables_set_up_and_not_its_children(tmp_path):
    variables = {
        "MUSTER_SIMULATED": "1",
        "MUSTER_GENERATION": "2",
        "MUSTER_MODEL": "not/this-one",
        "MUSTER_STORE": f"http://127.0.0.1:{free_port()}",
    }
    with Up(tmp_path, "--proxies", 1, "--", "--router", "round_robin", env=variables) as up:
        assert [model["id"] for model in up.get("/v1/models").json()["data"]] == ["simulated"]
        assert assert_serves(up).generation != assert_serves(up).generation

        up.member("generation-1").kill()
        up.process.wait_for_log("generation-1 exited")
        assert_serves(up)

        up.member("proxy-1").kill()
        assert up.process.wait() == 1
        assert "no proxy is left" in up.process.log


def test_a_port_that_others_would_share_is_refused(spawn):
    port = free_port()
    with socket.create_server(("127.0.0.1", port), reuse_port=True):
        up = spawn(muster("up", "--simulated", "--port", port))
        assert up.wait() == 1
    assert f"cannot listen on 127.0.0.1:{port}" in up.log
    assert "--port" in up.log


def test_a_member_that_cannot_start_is_quoted(spawn):
    up = spawn(
        muster(
            "up",
            "--simulated",
            "--port",
            free_port(),
            "--dashboard-port",
            0,
            "--",
            "--no-such-flag",
        )
    )
    assert up.wait(timeout=120) == 1
    assert re.search(r"proxy-\d exited with status 2", up.log)
    assert "--no-such-flag" in up.log


def test_workers_of_any_role_replace_the_usual_pair(tmp_path):
    with Up(tmp_path, "--simulated", "--any", 1, "--proxies", 1) as up:
        assert assert_serves(up).aggregated.startswith("any-")
        assert "context-1" not in up.process.log


def test_with_autoscale_a_worker_that_is_drained_by_hand_is_replaced(tmp_path):
    with Up(tmp_path, "--autoscale", "--proxies", 1) as up:
        first = assert_serves(up).aggregated
        store = re.search(r"Status .* status (.*)", up.process.log)[1].split()
        subprocess.run(muster("drain", first, *store), check=True, capture_output=True)
        up.process.wait_for_log("serves on any-2")
        assert wait_until(lambda: assert_serves(up)).aggregated != first
        assert up.stop(signal.SIGINT) == 0
