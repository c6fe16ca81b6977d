"""Takes a real engine's command line and variables, and runs the devengine with what they say.

It runs in a container. Its first argument names the engine. A setting that the compose file leaves
out has the engine's own default, and a port for which the devengine has no use is held all the
same, so that two workers collide here if they would on GPUs.
"""

import argparse
import json
import os
import socket
import sys
from pathlib import Path

import yaml

held = []


def options(arguments, *positional, **defaults):
    """These options, which may be spelt with dashes or underscores. Others are passed over."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name in positional:
        parser.add_argument(name)
    for name, default in {"host": "127.0.0.1", "port": "8000", **defaults}.items():
        parser.add_argument(
            *{f"--{name}", f"--{name.replace('_', '-')}"}, dest=name, default=default
        )
    return parser.parse_known_args(arguments)[0]


def hold(host, port):
    held.append(socket.create_server((host, int(port))))


def events(config):
    replay_port = json.loads(config)["replay_endpoint"].rpartition(":")[2]
    return {"kv-events-endpoint": json.loads(config)["endpoint"], "kv-replay-port": replay_port}


def trtllm(arguments):
    given = options(arguments, "program", "model", tp_size=1, extra_llm_api_options=None)
    config = yaml.safe_load(Path(given.extra_llm_api_options).read_text())
    assert config["cache_transceiver_config"]["backend"]
    # It has no role of its own, but refuses to prefill with the overlap scheduler.
    role = "any" if config.get("disable_overlap_scheduler") else "decode"
    return given, given.tp_size, {"role": role, "served-model-name": given.model}


def vllm(arguments):
    configs = {"kv_transfer_config": None, "kv_events_config": None}
    given = options(arguments, "model", tensor_parallel_size=1, **configs)
    roles = {"kv_producer": "prefill", "kv_consumer": "decode", "kv_both": "any"}
    flags = events(given.kv_events_config) | {
        "role": roles[json.loads(given.kv_transfer_config)["kv_role"]],
        "served-model-name": given.model,
        "bootstrap-port": os.environ.get("VLLM_NIXL_SIDE_CHANNEL_PORT", 5600),
    }
    return given, given.tensor_parallel_size, flags


def sglang(arguments):
    ports = {"disaggregation_bootstrap_port": 8998, "nccl_port": 0, "kv_events_config": None}
    given = options(arguments, model_path=None, tp_size=1, disaggregation_mode="null", **ports)
    hold("127.0.0.1", given.nccl_port)
    roles = {"prefill": "prefill", "decode": "decode", "null": "aggregated"}
    flags = events(given.kv_events_config) | {
        "role": roles[given.disaggregation_mode],
        "served-model-name": given.model_path,
        "bootstrap-port": given.disaggregation_bootstrap_port,
    }
    return given, given.tp_size, flags


def lightllm(arguments):
    ports = {"pd_master_port": 1212, "nccl_port": 28765}
    given = options(arguments, model_name=None, tp=1, run_mode="normal", **ports)
    hold("127.0.0.1", given.nccl_port)
    roles = {"prefill": "prefill", "decode": "decode", "normal": "aggregated"}
    flags = {
        "role": roles[given.run_mode],
        "served-model-name": given.model_name,
        "pd-master-port": given.pd_master_port,
    }
    return given, given.tp, flags


if __name__ == "__main__":
    from muster.cli import main

    engine, *arguments = sys.argv[1:]
    given, size, flags = globals()[engine](arguments)
    print(f"{size} ranks on GPUs {os.environ['CUDA_VISIBLE_DEVICES']}", flush=True)
    flags |= {"engine": engine, "host": given.host, "port": given.port}
    flags |= {"decode-seconds-per-token": 0.01}
    main(["devengine", "--simulated", *(f"--{name}={value}" for name, value in flags.items())])
