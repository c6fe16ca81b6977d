"""Real engines on the CPU, from the environments that `scripts/get-vllm` and `get-sglang` make."""

import ctypes
import json
import socket
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.harness import Process, Worker, free_port, free_ports

BIN = Path(__file__).parents[2] / ".engines/vllm/bin"
SGLANG = BIN.parents[1] / "sglang/bin/python", Path(__file__).with_name("sglang_on_cpu.py")
MODEL = "smol"
START_TIMEOUT = 600  # Three instances import torch on two cores.

_QUIET = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "OMP_NUM_THREADS": "1",
}
_LOOPBACK = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "UCX_NET_DEVICES": "lo",
    "UCX_TLS": "tcp,self",
}
ALONE = _QUIET | _LOOPBACK | {"VLLM_CPU_OMP_THREADS_BIND": "nobind"}  # One thread, on any core.


def start_vllm(role: str, weights: Path, logs: Path, *flags, env=None) -> Worker:
    """`flags` add to the usual ones, and override them."""
    port, side_channel, events, replay = free_ports(4)
    transfer = {
        "kv_connector": "NixlConnector",
        "kv_role": {"context": "kv_producer", "any": "kv_both"}.get(role, "kv_consumer"),
        "kv_buffer_device": "cpu",
    }
    publishing = {
        "enable_kv_cache_events": True,
        "endpoint": f"tcp://127.0.0.1:{events}",
        "replay_endpoint": f"tcp://127.0.0.1:{replay}",
    }
    command = [
        *(BIN / "vllm", "serve", weights, "--served-model-name", MODEL),
        *("--host", "127.0.0.1", "--port", port, "--dtype", "float32", "--enforce-eager"),
        *("--max-model-len", 2048, "--max-num-seqs", 8, "--block-size", 32),
        *("--kv-cache-memory-bytes", 2**28, "--enable-prompt-tokens-details"),
        *(() if role == "aggregated" else ("--kv-transfer-config", json.dumps(transfer))),
        *("--kv-events-config", json.dumps(publishing), *flags),
    ]
    env = ALONE | (env or {}) | {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(side_channel)}
    return _worker(port, role, Process(command, logs, name=f"vllm-{role}", env=env))


def start_sglang(role: str, weights: Path, logs: Path, *flags, env=None) -> Worker:
    """`flags` add to the usual ones, and override them. There are ports for two ranks."""
    port, bootstrap, events, _, replay, _ = free_ports(6)
    transfer = (
        *("--disaggregation-mode", "prefill" if role == "context" else "decode"),
        *("--disaggregation-transfer-backend", "nixl"),
        *("--disaggregation-bootstrap-port", bootstrap),
    )
    publishing = {
        "publisher": "zmq",
        "endpoint": f"tcp://127.0.0.1:{events}",
        "replay_endpoint": f"tcp://127.0.0.1:{replay}",
    }
    command = [
        *(*SGLANG, "--model-path", weights, "--served-model-name", MODEL),
        *("--host", "127.0.0.1", "--port", port, "--device", "cpu", "--dtype", "float32"),
        *("--attention-backend", "torch_native", "--sampling-backend", "pytorch"),
        *("--grammar-backend", "none", "--disable-overlap-schedule", "--enable-cache-report"),
        *("--max-total-tokens", 4096, "--context-length", 2048, "--page-size", 16),
        "--sleep-on-idle",  # Or its scheduler spins on a whole core.
        *(() if role == "aggregated" else transfer),
        *("--kv-events-config", json.dumps(publishing), *flags),
    ]
    env = _QUIET | _LOOPBACK | (env or {})
    return _worker(port, role, Process(command, logs, name=f"sglang-{role}", env=env))


def start_transformers(weights: Path, logs: Path) -> Worker:
    port = free_port()
    command = [BIN / "transformers", "serve", weights, "--host", "127.0.0.1", "--port", port]
    command += ["--device", "cpu", "--dtype", "float32"]
    return _worker(port, "aggregated", Process(command, logs, name="transformers", env=_QUIET))


def require_mooncake():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("Mooncake listens on every address, so run it with `make test-mooncake`")
    try:
        ctypes.CDLL("libibverbs.so.1")
    except OSError:
        pytest.fail("Mooncake needs libibverbs even for TCP: install libibverbs1 or rdma-core")


def transferred_tokens(worker: Worker) -> float:
    """By vLLM's own count."""
    return sum(
        sample.value
        for family in text_string_to_metric_families(worker.get("/metrics").text)
        for sample in family.samples
        if sample.name == "vllm:prompt_tokens_by_source_total"
        and sample.labels["source"] == "external_kv_transfer"
    )


def _worker(port: int, role: str, process: Process) -> Worker:
    return Worker(f"http://127.0.0.1:{port}", process, id="", record={"server_role": role})
