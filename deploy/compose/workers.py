#!/usr/bin/env python3
"""Runs several workers on this host, each with its own GPUs, ports and agent.

    ./workers.py start prefill:0 prefill:1 decode:2,3 decode:4-7
    ./workers.py start decode          # on the first GPUs that are free
    ./workers.py list
    ./workers.py stop 2                # the worker that has GPU 2

The engine, the model and the cluster come from .env; see docs/deploy.md.
"""

# Compose can neither count nor add, so this works out each worker's variables, and then runs the
# file that .env names as a project of its own. The containers' labels are the only state. A GPU
# host need not have Muster installed, so this uses nothing but Python 3.10's standard library.

from __future__ import annotations

import argparse
import fcntl
import json
import os
import re
import socket
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
ROLES = ("prefill", "decode", "aggregated", "any")
SYNONYMS = {"context": "prefill", "generation": "decode"}
DEFAULTS = {
    "COMPOSE_FILE": "",
    "COMPOSE_PROJECT_NAME": "muster-worker",
    "NODE_ADDRESS": "",
    "HOST_GPUS": "",
    "FIRST_PORT": "17000",  # From 20000 on, SGLang and LightLLM choose ports of their own.
    "TP": "1",
} | {f"{role.upper()}_TP": "" for role in ROLES}

# A worker has the block of ports that goes with its first GPU. These are places in that block.
BLOCK = 100
PORTS = {
    "ENGINE_PORT": 0,
    "AGENT_PORT": 1,
    "BOOTSTRAP_PORT": 2,
    "BRIDGE_PORT": 3,
    "BRIDGE_HTTP_PORT": 4,
    "NCCL_PORT": 5,
    # Engines add each data-parallel rank's number to these three.
    "SIDE_CHANNEL_PORT": 20,
    "KV_EVENTS_PORT": 40,
    "KV_REPLAY_PORT": 60,
}
HIGHEST_PORT = 65535


class Refusal(Exception):
    """The message names the cause, for the user."""


@dataclass(frozen=True)
class Worker:
    name: str  # Empty unless one was given.
    role: str
    gpus: tuple[int, ...]
    port: int
    project: str

    def __str__(self) -> str:
        return f"{self.name or 'a worker'} ({self.role} on GPU {joined(self.gpus)})"


def joined(items: Iterable[object]) -> str:
    return ",".join(map(str, items))


def parse_gpus(text: str) -> tuple[int, ...]:
    gpus: list[int] = []
    for part in text.split(","):
        found = re.fullmatch(r"\s*([0-9]{1,3})\s*(?:-\s*([0-9]{1,3})\s*)?", part)
        if not found or int(found[1]) > int(found[2] or found[1]):
            raise Refusal(f"{text!r} is not GPUs' numbers, such as 0 or 2,3 or 4-7")
        gpus += range(int(found[1]), int(found[2] or found[1]) + 1)
    if len(set(gpus)) < len(gpus):
        raise Refusal(f"{text!r} names a GPU twice")
    return tuple(sorted(gpus))


def parse_wish(text: str) -> tuple[str, tuple[int, ...]]:
    """Reads ROLE or ROLE:GPUS."""
    word, colon, gpus = text.partition(":")
    if (role := SYNONYMS.get(word.lower(), word.lower())) not in ROLES:
        raise Refusal(f"{text!r} is not ROLE or ROLE:GPUS, with a role among {', '.join(ROLES)}")
    return role, parse_gpus(gpus) if colon else ()


def number(settings: dict[str, str], name: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,4}", settings[name]):
        raise Refusal(f"{name} is {settings[name]!r}, and must be a number from 1 to 99999")
    return int(settings[name])


def new_worker(settings: dict[str, str], role: str, gpus: tuple[int, ...], name: str) -> Worker:
    port = number(settings, "FIRST_PORT") + BLOCK * gpus[0]
    if port + BLOCK - 1 > HIGHEST_PORT:
        raise Refusal(f"GPU {gpus[0]}'s ports would go beyond {HIGHEST_PORT}: lower FIRST_PORT")
    project = f"{settings['COMPOSE_PROJECT_NAME']}-gpu{gpus[0]}"
    return Worker(name, role, gpus, port, project)


def place(
    wishes: list[str],
    name: str,
    settings: dict[str, str],
    usable: tuple[int, ...],
    present: list[Worker],
) -> list[Worker]:
    """A worker for each wish. One that is there already may be wished for again."""
    placed: list[Worker] = []
    # Those that name their GPUs go first, so that the others take what is left.
    for role, gpus in sorted(map(parse_wish, wishes), key=lambda wish: not wish[1]):
        same = (
            worker
            for worker in present
            if (worker.role, worker.name) == (role, name or worker.name)
            and worker.gpus == (gpus or (name and worker.gpus))
            and worker not in placed
        )
        if worker := next(same, None):
            placed.append(worker)
            continue
        owners = {gpu: worker for worker in present + placed for gpu in worker.gpus}
        gpus = gpus or _first_free(role, settings, [gpu for gpu in usable if gpu not in owners])
        for gpu in gpus:
            if gpu not in usable:
                raise Refusal(f"there is no GPU {gpu}: workers here may use {joined(usable)}")
            if gpu in owners:
                verb = "is taken by" if owners[gpu] in present else "is also asked for by"
                raise Refusal(f"GPU {gpu} {verb} {owners[gpu]}")
        worker = new_worker(settings, role, gpus, name)
        for other in owners.values():
            if name and other.name == name:
                raise Refusal(f"the name is taken by {other}")
        placed.append(worker)
    return placed


def _first_free(role: str, settings: dict[str, str], free: list[int]) -> tuple[int, ...]:
    own = f"{role.upper()}_TP"
    size = number(settings, own if settings[own] else "TP")
    if len(free) < size:
        raise Refusal(f"a {role} worker needs {size} GPU(s), and the host has {len(free)} free")
    return tuple(free[:size])


def variables_of(worker: Worker) -> dict[str, str]:
    return {name: str(worker.port + offset) for name, offset in PORTS.items()} | {
        "TP": str(len(worker.gpus)),
        "WORKER_NAME": worker.name,
        "WORKER_ROLE": worker.role,
        "WORKER_GPUS": joined(worker.gpus),
    }


def run(*command: str, given: str = "") -> str:
    try:
        done = subprocess.run(command, cwd=FOLDER, input=given, capture_output=True, text=True)
    except OSError as error:
        raise Refusal(f"cannot run {command[0]}: {error.strerror}") from None
    if done.returncode:
        raise Refusal((done.stderr or done.stdout).strip() or f"{command[0]} failed")
    return done.stdout


def read_settings() -> dict[str, str]:
    """Compose fills them in, so that .env is read here just as it is for the workers."""
    blanks = {name: f"${{{name}:-{default}}}" for name, default in DEFAULTS.items()}
    form = {"name": DEFAULTS["COMPOSE_PROJECT_NAME"], "services": {}, "x-settings": blanks}
    filled = run("docker", "compose", "--file=-", "config", "--format=json", given=json.dumps(form))
    settings: dict[str, str] = json.loads(filled)["x-settings"]
    for name in ("COMPOSE_FILE", "NODE_ADDRESS"):
        if not settings[name]:
            raise Refusal(f"set {name} in {FOLDER / '.env'}; see .env.example")
    return settings


def usable_gpus(settings: dict[str, str]) -> tuple[int, ...]:
    try:
        query = ("nvidia-smi", "--query-gpu=index", "--format=csv,noheader")
        return parse_gpus(settings["HOST_GPUS"] or joined(run(*query).split()))
    except Refusal as error:
        raise Refusal(f"{error}. HOST_GPUS in .env says which GPUs workers may use") from None


def containers() -> list[dict[str, str]]:
    """Of each container of any compose project, its status and the labels that matter here."""
    labels = {name: f"muster.{name}" for name in ("host", "name", "role", "gpus", "port")}
    labels |= {name: f"com.docker.compose.{name}" for name in ("project", "service")}
    fields = {name: f'.Label "{label}"' for name, label in labels.items()}
    fields |= {"state": ".State", "status": ".Status"}
    row = "[" + joined(f"{{{{json ({field})}}}}" for field in fields.values()) + "]"
    rows = run("docker", "ps", "--all", f"--filter=label={labels['project']}", f"--format={row}")
    return [dict(zip(fields, json.loads(line), strict=True)) for line in rows.splitlines()]


def workers_among(found: list[dict[str, str]], settings: dict[str, str]) -> list[Worker]:
    """Those of other models count too, and so do those from before the address was changed."""
    prefix = f"{settings['COMPOSE_PROJECT_NAME']}-gpu"
    workers = {
        Worker(c["name"], c["role"], parse_gpus(c["gpus"]), int(c["port"]), c["project"])
        for c in found
        if c["gpus"] and (c["host"] == settings["NODE_ADDRESS"] or c["project"].startswith(prefix))
    }
    return sorted(workers, key=lambda worker: worker.gpus)


def check_ports(worker: Worker, address: str) -> None:
    """An engine would find out only after it had loaded its model, and then restart for ever."""
    for port in (worker.port + offset for offset in PORTS.values()):
        for host in (address, "127.0.0.1"):
            try:
                family = socket.AF_INET6 if ":" in host else socket.AF_INET
                socket.create_server((host.strip("[]"), port), family=family).close()
            except OSError as error:
                hint = "Check NODE_ADDRESS, or move FIRST_PORT"
                raise Refusal(f"{worker} cannot have port {port}: {error}. {hint}") from None


def compose(worker: Worker, *arguments: str, env: dict[str, str] | None = None) -> bool:
    """Whether it succeeded. Its output is shown, since pulling an engine's image takes minutes."""
    command = ("docker", "compose", f"--project-name={worker.project}", *arguments)
    return subprocess.call(command, cwd=FOLDER, env=os.environ | (env or {})) == 0


def remove(worker: Worker) -> None:
    # Given no file, Compose goes by the containers' labels. The agent stops first, and drains.
    if not compose(worker, "down"):
        raise Refusal(f"could not stop {worker}")
    print(f"Removed {worker}", flush=True)


def start(settings: dict[str, str], wishes: list[str], name: str) -> None:
    if name and len(wishes) > 1:
        raise Refusal("--name is for one worker")
    if name and not re.fullmatch(r"(?=.*[A-Za-z])[A-Za-z0-9][A-Za-z0-9_.-]{0,127}", name):
        raise Refusal(f"{name!r} is no name: use letters, digits and _.-, with at least a letter")
    files = settings["COMPOSE_FILE"]
    stack = run("docker", "compose", "config", "--no-interpolate", "--format=json")
    if not (roles := json.loads(stack).get("x-roles")):
        raise Refusal(f"COMPOSE_FILE is {files}, and must begin with one of the worker-*.yaml")
    with Path(__file__).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Or two runs at once would find the same GPUs free.
        found, whole = containers(), settings["COMPOSE_PROJECT_NAME"]
        if any(c["project"] == whole and c["state"] not in ("exited", "created") for c in found):
            raise Refusal(f"the project {whole} has all of the GPUs: run `docker compose down`")
        present = workers_among(found, settings)
        workers = place(wishes, name, settings, usable_gpus(settings), present)
        for worker in workers:
            if worker.role not in roles:
                raise Refusal(f"{files} has no role {worker.role}, only {', '.join(roles)}")
            if worker not in present:
                check_ports(worker, settings["NODE_ADDRESS"])
        for worker in workers:
            env = {"COMPOSE_FILE": f"{files}:shared-host.yaml"} | variables_of(worker)
            _bring_up(worker, env | roles[worker.role], is_new=worker not in present)


def _bring_up(worker: Worker, env: dict[str, str], *, is_new: bool) -> None:
    print(f"Starting {worker}" if is_new else f"Keeping {worker} as it is", flush=True)
    # Recreating an engine would cut its requests, since its agent would not have drained.
    if not compose(worker, "up", "--detach", "--no-recreate", env=env):
        if is_new:  # Or its containers, which never ran, would keep the GPUs.
            remove(worker)
        raise Refusal(f"could not start {worker}")


def stop(settings: dict[str, str], which: list[str]) -> None:
    present = workers_among(containers(), settings)
    chosen = set() if which else set(present)
    for word in which:
        gpus = set(parse_gpus(word)) if re.fullmatch(r"[0-9,-]+", word) else set()
        meant = {w for w in present if (w.name and w.name == word) or gpus & set(w.gpus)}
        if not meant:  # No error, since an autoscaler may stop a worker twice.
            print(f"No worker here has the GPU or the name {word!r}", file=sys.stderr)
        chosen |= meant
    with ThreadPoolExecutor(len(chosen) or 1) as pool:  # So that all drain at the same time.
        list(pool.map(remove, chosen))


def show(settings: dict[str, str]) -> None:
    found = containers()
    status = {(c["project"], c["service"]): c["status"] for c in found}
    rows = [["GPUS", "ROLE", "PORT", "NAME", "PROJECT", "ENGINE", "AGENT"]]
    for w in workers_among(found, settings):
        parts = (status.get((w.project, service), "gone") for service in ("engine", "agent"))
        rows.append([joined(w.gpus), w.role, str(w.port), w.name or "-", w.project, *parts])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def main() -> None:
    plain = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=plain)
    commands = parser.add_subparsers(dest="command", required=True)
    starting = commands.add_parser("start", help="Start workers. Each joins once it has loaded.")
    starting.add_argument("wishes", nargs="+", metavar="ROLE[:GPUS]")
    starting.add_argument(
        "--name", default="", help="A name by which you, or an autoscaler, can stop it."
    )
    stopping = commands.add_parser("stop", help="Drain workers, and remove them.")
    stopping.add_argument("which", nargs="*", metavar="GPU|NAME")
    stopping.add_argument("--all", action="store_true")
    commands.add_parser("list", help="Show this host's workers.")
    given = parser.parse_args()
    try:
        if given.command == "start":
            start(read_settings(), given.wishes, given.name)
        elif given.command == "list":
            show(read_settings())
        elif given.all == bool(given.which):
            stopping.error("give GPUs or names, or else --all")
        else:
            stop(read_settings(), given.which)
    except Refusal as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
