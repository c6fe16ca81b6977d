"""The shim before Dynamo's router, with a stand-in for the router that records what it is told."""

import asyncio
import json
import os
from contextlib import AsyncExitStack

import httpx
import pytest

from benchmarks.dynamo.plan import Limits, Member, PoolPlan, Tuning
from benchmarks.dynamo.pool import Pool
from benchmarks.dynamo.replicas import variables
from benchmarks.dynamo.shim import Shim
from devengine.server import Response, json_response, listen
from devengine.simulated import prompt_ids
from tests.harness import eventually

REQUEST = {"prompt": " a b c", "max_tokens": 9, "stream": True}
TOKEN = b'data: {"choices":[{"text":" a"}]}\n\n'


class Rig:
    """One worker, which holds its answers until they are let go, behind a shim."""

    def __init__(self, stack):
        self.stack, self.told, self.bodies = stack, [], []
        self.prefilled, self.first_token, self.last_token = (asyncio.Event() for _ in range(3))
        self.refusal = self.failure = None

    async def start(self, *roles, bootstrap_port=None, **options):
        member = Member(await self._serve(self._work), bootstrap_port)
        settings = {role: variables(role, Tuning(options), None) for role in roles}
        pools = {
            role: Pool(PoolPlan([member], each, None, []), Limits(2, 9, 9), self._service(role))
            for role, each in settings.items()
        }
        url = await self._serve(Shim(pools).handle)
        client = httpx.AsyncClient(base_url=url, trust_env=False, verify=False)
        self.client = await self.stack.enter_async_context(client)

    def ask(self):
        return asyncio.create_task(self.client.post("/v1/completions", json=REQUEST))

    async def is_told(self, *notices):
        await eventually(lambda: sorted(self.told) == sorted(notices), timeout=5)
        self.told.clear()

    async def _serve(self, handler):
        server = await listen(handler, "127.0.0.1", 0)
        self.stack.callback(server.close)
        await server.start_serving()
        return f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"

    async def _work(self, exchange):
        self.bodies.append(body := json.loads(exchange.body))
        if self.failure:
            return Response(status=self.failure)
        if not body.get("stream"):
            await self.prefilled.wait()
            return json_response({"kv_transfer_params": {"ticket": 7}})
        exchange.start_stream("text/event-stream")
        await self.first_token.wait()
        await exchange.write(TOKEN)
        await self.last_token.wait()
        await exchange.write(4 * TOKEN)
        return None

    def _service(rig, role):  # noqa: N805 (`self` is the service's)
        class Service:
            def __init__(self, **_):
                pass

            async def select_and_reserve(self, request):
                if rig.refusal:
                    raise rig.refusal
                assert request["token_ids"] == prompt_ids(REQUEST["prompt"])
                rig.told.append(f"book {role}")
                return {"worker_id": 0, "overlap": {"gpu": 2}}

            async def prefill_complete(self, _name):
                rig.told.append(f"begun {role}")

            async def free_reservation(self, _name):
                rig.told.append(f"free {role}")

            def add_output_block(self, _name):
                rig.told.append("block")

            def loads(self):
                return []

        return Service


@pytest.fixture
async def rig():
    async with AsyncExitStack() as stack:
        yield Rig(stack)


@pytest.mark.parametrize(("tracks", "blocks"), [(False, []), (True, ["block", "block"])])
async def test_dynamo_hears_of_the_first_token_and_of_the_end(rig, tracks, blocks):
    await rig.start("aggregated", track_output_blocks=tracks)
    answer = rig.ask()
    await eventually(lambda: rig.bodies)
    await rig.is_told("book aggregated")
    rig.first_token.set()
    await rig.is_told("begun aggregated")
    rig.last_token.set()
    await rig.is_told(*blocks, "free aggregated")
    assert (await answer).content == 5 * TOKEN
    counts = (await rig.client.get("/counts")).json()
    assert (counts["requests"], counts["predicted_hits"]) == (1, 2)
    assert counts["own_seconds"] > 0


@pytest.mark.parametrize("bootstrap_port", [None, 8998], ids=["vllm", "sglang"])
async def test_a_prefill_worker_is_released_when_its_own_leg_ends(rig, bootstrap_port):
    await rig.start("prefill", "decode", bootstrap_port=bootstrap_port)
    answer = rig.ask()
    at_once, afterwards = (["book decode"], []) if bootstrap_port else ([], ["book decode"])
    await eventually(lambda: rig.bodies)
    await rig.is_told("book prefill", *at_once)
    rig.prefilled.set()
    await rig.is_told("free prefill", *afterwards)
    rig.first_token.set()
    rig.last_token.set()
    await rig.is_told("begun decode", "free decode")
    assert (await answer).content == 5 * TOKEN
    prefill, decode = sorted(rig.bodies, key=lambda body: body["max_tokens"])
    if bootstrap_port:
        assert prefill["bootstrap_room"] == decode["bootstrap_room"]
    else:
        assert decode == REQUEST | {"kv_transfer_params": {"ticket": 7}}


async def test_a_client_that_leaves_releases_both_workers(rig):
    await rig.start("prefill", "decode", bootstrap_port=8998)
    answer = rig.ask()
    await rig.is_told("book prefill", "book decode")
    answer.cancel()
    await rig.is_told("free prefill", "free decode")


async def test_a_failed_worker_is_released_and_its_request_fails(rig):
    await rig.start("aggregated")
    rig.failure = 400
    assert (await rig.ask()).status_code == 500
    await rig.is_told("book aggregated", "free aggregated")


@pytest.mark.parametrize(("error", "status"), [(429, 429), (503, 500)])
async def test_only_a_full_queue_counts_as_a_refusal(rig, error, status):
    await rig.start("aggregated")
    rig.refusal = Exception()
    rig.refusal.status_code = error
    assert (await rig.ask()).status_code == status
    assert not rig.bodies


def test_each_role_has_only_its_own_settings(tmp_path):
    def service(**_):
        return {name: value for name, value in os.environ.items() if "DYN_ROUTER_" in name}

    tuning = Tuning({"queue_threshold": 0}, {"track_output_blocks": True}, {"router": {}})
    plans = [PoolPlan([], variables(r, tuning, tmp_path), None, []) for r in ("prefill", "decode")]
    prefill, decode = (Pool(plan, Limits(2, 9, 9), service).service for plan in plans)
    assert prefill["DYN_ROUTER_QUEUE_THRESHOLD"] == "0"
    assert prefill["DYN_ROUTER_POLICY_CONFIG"].startswith(str(tmp_path))
    assert decode["DYN_ROUTER_TRACK_OUTPUT_BLOCKS"] == "true"
    assert not prefill.keys() & decode.keys()
