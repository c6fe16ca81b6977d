"""Starts replicas of Dynamo's router, and checks that they hear the workers and each other."""

import json
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import msgspec

from benchmarks.dynamo.plan import Limits, Member, Plan, PoolPlan, Tuning
from benchmarks.dynamo.shim import Counts
from benchmarks.peers import ONE_THREAD, install_dynamo, require_loopback_only
from tests.harness import Process, Service, free_port, wait_until
from tests.harness.handles import Worker

# What Dynamo's frontend sets for each role. It tracks no active blocks on prefill workers. The
# service always does, so here the prompt's cost is scaled until they only break ties.
_ROLE_OPTIONS = {
    "aggregated": {},
    "prefill": {"prefill_load_scale": 10_000},
    "decode": {
        "use_kv_events": False,
        "kv_overlap_score_credit": 0,
        "assume_kv_reuse": False,
        "track_prefill_tokens": False,
    },
}


@dataclass(frozen=True)
class Replicas:
    services: list[Service]

    @classmethod
    def start(
        cls,
        logs: Path,
        stack: ExitStack,
        members: dict[str, list[Member]],
        limits: Limits,
        tuning: Tuning,
        count: int,
    ) -> "Replicas":
        require_loopback_only()
        packages = next(install_dynamo().glob("lib/*/site-packages"))
        sync_ports = {role: [free_port() for _ in range(count)] for role in members}
        services = []
        for number in range(count):
            pools = {}
            for role, ports in sync_ports.items():
                peers = [f"tcp://127.0.0.1:{port}" for port in ports if port != ports[number]]
                settings = variables(role, tuning, logs)
                pools[role] = PoolPlan(
                    members[role], settings, ports[number] if peers else None, peers
                )
            plan = Plan(free_port(), limits, pools)
            command = [sys.executable, "-m", "benchmarks.dynamo", packages]
            process = Process(
                [*command, msgspec.json.encode(plan).decode()],
                logs,
                name="dynamo",
                env=ONE_THREAD | {"DYN_LOG": "error"},
                cwd=Path(__file__).parents[2],
            )
            stack.callback(process.close)
            services.append(Service(f"http://127.0.0.1:{plan.port}", process))
        for service in services:
            service.process.wait_until(
                lambda service=service: service.get("/counts"), "Dynamo to hear every worker"
            )
        replicas = cls(services)
        replicas._check_sync()
        return replicas

    def counts(self) -> list[Counts]:
        answers = (service.get("/counts").content for service in self.services)
        return [msgspec.json.decode(answer, type=Counts) for answer in answers]

    def shim_seconds(self) -> float:
        """The mean time that the shim itself added to a request."""
        counts = self.counts()
        return sum(c.own_seconds for c in counts) / max(1, sum(c.requests for c in counts))

    def predicted_hits(self) -> int:
        return sum(each.predicted_hits for each in self.counts())

    def _check_sync(self):
        def all_count(requests: int) -> bool:
            return all(set(each.active.values()) == {requests} for each in self.counts())

        for service in self.services:
            wait_until(
                lambda service=service: service.post("/hold") and all_count(1),
                "every replica of Dynamo to hear of one's booking",
            )
            service.post("/release")
            wait_until(lambda: all_count(0), "every replica of Dynamo to hear of a release")


def member(worker: Worker, events_port: int | None = None) -> Member:
    events = events_port and f"tcp://127.0.0.1:{events_port}"
    return Member(worker.url, worker.record["bootstrap_port"], events)


def variables(role: str, tuning: Tuning, folder: Path) -> dict[str, str]:
    """The environment of a role's service. A policy is written to a file in `folder`."""
    options = _ROLE_OPTIONS[role] | (tuning.decode_options if role == "decode" else tuning.options)
    if tuning.policy and role != "decode":
        options["policy_config"] = path = folder / "dynamo-policy.yaml"
        path.write_text(json.dumps(tuning.policy))  # JSON is YAML.
    return {
        f"DYN_ROUTER_{name.upper()}": json.dumps(value) if isinstance(value, bool) else str(value)
        for name, value in options.items()
    }
