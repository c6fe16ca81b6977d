"""`muster autoscale` on compose.yaml, while the load rises and falls."""

import asyncio
import json
import random
import subprocess
import time

import httpx
import pytest

from devengine.simulated import WORDS, expected_text
from tests.compose.stack import FOLDER, Stack
from tests.harness import Route, eventually, free_port, muster

pytestmark = pytest.mark.timeout(900)  # It may have to wait for the images to be built.

SECRET = "not-a-secret"
TOKENS = 12
ENDLESS = 8000  # Tokens that take ten minutes, which outlasts the way down.
# A worker meets these targets for five streams at once, or for about two requests a second.
SETTINGS = {
    "DEVENGINE_FLAGS": "--batching --step-seconds=0.05 --token-seconds=0.025",
    "MUSTER_TTFT_TARGET": 2,
    "MUSTER_ITL_TARGET": 0.2,
    "MUSTER_CLUSTER_SECRET": SECRET,
}
# Requests a second. A starved machine makes workers several times slower, and two still carry LOW.
LOW, HIGH = 0.2, 12
PATIENCE = 300  # For each half. A busy machine starts containers slowly, which lengthens the hold.


class Load:
    """Requests at a steady rate. One may be refused with 429, and otherwise must be right."""

    def __init__(self, client: httpx.AsyncClient):
        self.rate = LOW
        self.served_by: list[str] = []
        self._client = client

    async def run(self):
        words = random.Random(0)
        async with asyncio.TaskGroup() as requests:
            while self.rate:
                requests.create_task(self._ask(" ".join(words.choices(WORDS, k=2))))
                rate, sent = self.rate, time.monotonic()
                while self.rate == rate and time.monotonic() < sent + 1 / rate:  # noqa: ASYNC110
                    await asyncio.sleep(1 / HIGH)

    async def _ask(self, prompt: str):
        body = {"model": "simulated", "prompt": prompt, "max_tokens": TOKENS, "stream": True}
        reply = await self._client.post("/v1/completions", json=body)
        if reply.status_code != 429:
            assert reply.status_code == 200, reply.text
            *events, last = (line[6:] for line in reply.text.splitlines() if line[:6] == "data: ")
            choices = [choice for event in events for choice in json.loads(event)["choices"]]
            assert "".join(choice["text"] for choice in choices) == expected_text(prompt, TOKENS)
            assert last == "[DONE]"
            self.served_by.append(worker_of(reply))


class LongStreams:
    """At most one on each worker. They flow until they are cancelled, and must be right so far."""

    def __init__(self, client: httpx.AsyncClient, group: asyncio.TaskGroup):
        self.pieces: dict[str, list[str]] = {}  # By worker.
        self._client, self._group = client, group
        self._readers: list[asyncio.Task] = []

    async def try_one_more(self) -> int:
        """Returns how many there are."""
        prompt = f"long {len(self.pieces)}"
        body = {"model": "simulated", "prompt": prompt, "max_tokens": ENDLESS, "stream": True}
        request = self._client.build_request("POST", "/v1/completions", json=body)
        reply = await self._client.send(request, stream=True)
        assert reply.status_code in (200, 429), await reply.aread()
        if reply.status_code == 429 or (worker := worker_of(reply)) in self.pieces:
            await reply.aclose()
        else:
            pieces = self.pieces[worker] = []
            self._readers.append(self._group.create_task(self._read(reply, prompt, pieces)))
        return len(self.pieces)

    def cancel(self):
        for reader in self._readers:
            reader.cancel()

    async def _read(self, reply: httpx.Response, prompt: str, pieces: list[str]):
        try:
            async for line in reply.aiter_lines():
                if line.startswith("data: "):
                    assert '"choices"' in line, line
                    pieces += (choice["text"] for choice in json.loads(line[6:])["choices"])
            raise AssertionError(f"a stream ended after {len(pieces)} pieces")
        finally:
            await reply.aclose()
            assert expected_text(prompt, ENDLESS).startswith("".join(pieces))


def worker_of(reply: httpx.Response) -> str:
    return Route.of(reply).aggregated or Route.of(reply).generation


@pytest.fixture
def stack(images, tmp_path):
    with Stack("compose.yaml", tmp_path, **images, **SETTINGS, DASHBOARD_PORTS=free_port()) as own:
        # Two members of etcd are a quorum.
        own.up("etcd-1", "etcd-2", "monitor", "proxy", "any", monitor=1, proxy=1, any=3)
        yield own


def start_times(stack):
    return {each.id: each.attrs["State"]["StartedAt"] for each in stack.containers("any")}


def containers_left(stack):
    """Those that have stopped count too."""
    labels = [
        f"com.docker.compose.{label}" for label in (f"project={stack.project}", "service=any")
    ]
    return len(stack.docker.containers.list(all=True, sparse=True, filters={"label": labels}))


async def test_the_cluster_follows_the_load_and_no_admitted_request_fails(stack, images, spawn):
    stopped = stack.containers("any")[0]
    stopped.stop()  # As an operator might. Compose's own scaling would start it again.
    first = start_times(stack)
    [network] = stack.containers("proxy")[0].attrs["NetworkSettings"]["Networks"].values()
    project = ("--compose-file", FOLDER / "compose.yaml", "--compose-project", stack.project)
    variables = {name: str(value) for name, value in (images | SETTINGS).items()}
    limits = ("--min", 2, "--max", 6, "--drain-timeout", 3600)  # No stream is moved.
    autoscaler = spawn(muster("autoscale", *project, *limits), env=variables)

    url = f"http://{network['IPAddress']}:8000"
    async with httpx.AsyncClient(base_url=url, timeout=60, trust_env=False) as client:
        load = Load(client)
        async with asyncio.TaskGroup() as group:
            group.create_task(load.run())
            await eventually(
                lambda: load.served_by and "Keeping from" in autoscaler.log, timeout=90
            )
            assert len(first) == 2

            load.rate = HIGH
            await eventually(lambda: len(set(load.served_by)) >= 6, timeout=PATIENCE)
            await eventually(lambda: len(start_times(stack)) == 6, timeout=PATIENCE)
            assert first.items() <= start_times(stack).items()

            # Idle workers go first. Only two stay, so one of three with a stream has to go too.
            streams = LongStreams(client, group)
            async with asyncio.timeout(PATIENCE):
                while await streams.try_one_more() < 3:  # noqa: ASYNC110
                    await asyncio.sleep(1 / HIGH)

            load.rate = LOW
            victim, *_ = await eventually(
                lambda: [id_ for id_ in streams.pieces if f"Draining {id_}" in autoscaler.log],
                timeout=PATIENCE,
            )
            so_far = len(streams.pieces[victim])
            await eventually(lambda: len(streams.pieces[victim]) > so_far + 3 * TOKENS, timeout=60)
            assert f"{victim} is drained" not in autoscaler.log
            streams.cancel()

            await eventually(lambda: containers_left(stack) == 3, timeout=PATIENCE)
            served, load.rate = len(load.served_by), 1
            await eventually(lambda: len(load.served_by) > served + 1)
            load.rate = 0

    stopped.reload()
    assert stopped.status == "exited"
    assert containers_left(stack) == 3
    assert len(start_times(stack)) == 2
    assert autoscaler.terminate() == 0


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--compose-service=any=gpu"], "has no service 'gpu'"),
        (["--compose-service=any=fixed"], "sets network_mode"),
        ([], "no etcd of the project muster-test-absent is running"),
    ],
)
def test_a_project_that_cannot_be_scaled_is_explained(tmp_path, flags, problem):
    services = {"etcd": {"image": "none"}, "fixed": {"image": "none", "network_mode": "host"}}
    file = tmp_path / "compose.yaml"
    file.write_text(json.dumps({"name": "muster-test-absent", "services": services}))
    command = muster("autoscale", "--compose", *flags)
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert problem in result.stderr
