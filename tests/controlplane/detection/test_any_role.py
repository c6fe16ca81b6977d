import pytest

from controlplane import detection
from controlplane.detection import DetectionError, Detector, Hints
from controlplane.net.serving import control_client
from controlplane.workers import Role
from tests.controlplane.detection.servers import (
    PLAIN_VLLM,
    VLLM,
    Server,
    info_from,
    listing,
    sglang,
)
from tests.controlplane.detection.test_vllm_connectors import connector, multi, showing

COMPLETIONS = "/v1/completions"
PARAMS = {"remote_block_ids": [[1]], "remote_engine_id": "e", "remote_host": "h", "remote_port": 1}
PREFILLS = {COMPLETIONS: lambda _: {"kv_transfer_params": PARAMS}}
TRTLLM = {"/v1/models": listing("tensorrt_llm", "m")}


async def detected(routes, **hints):
    """What was found, and how many legs that took."""
    async with control_client(None) as client:
        with Server(routes) as server:
            given = Hints(any_role=True, **hints)
            return await detection.detect(client, server.url, None, given), len(server.posts)


@pytest.mark.parametrize("side", ["kv_both", "kv_consumer"])
async def test_a_vllm_that_returns_transfer_parameters_has_all_that_pairing_needs(side):
    routes = showing(connector("NixlConnector", side)) | PREFILLS
    info, legs = await detected(routes)
    worker = info.worker(id="w", url="http://h:1")
    fixed = await info_from(routes, role=Role.DECODE)
    assert (worker.role, worker.roles, legs) == (Role.AGGREGATED, tuple(Role), 1)
    assert (worker.pairing, worker.kv_traits) == (fixed.pairing, fixed.kv_traits)
    assert worker.kv_traits["connector"] == "nixl"


@pytest.mark.parametrize(
    ("routes", "hints", "named"),
    [
        (PLAIN_VLLM, {}, "no NixlConnector"),
        (showing(None), {}, "no connector"),
        (showing(connector("OffloadingConnector")), {}, "OffloadingConnector"),
        (showing(connector("MoRIIOConnector")), {}, "MoRIIOConnector"),
        (showing(connector("NixlConnector", "kv_producer")), {}, "kv_producer"),
        (showing(multi(connector("NixlConnector", "kv_producer"))), {}, "kv_producer"),
        (showing(connector("MooncakeConnector", "kv_consumer")), {}, "kv_consumer"),
        (PLAIN_VLLM, {"connector": "MooncakeConnector"}, "not known"),
    ],
)
async def test_a_vllm_whose_own_word_rules_it_out_is_sent_no_leg(routes, hints, named):
    info, legs = await detected(routes | PREFILLS, **hints)
    assert (info.role, info.any_role, legs) == (Role.AGGREGATED, False, 0)
    assert named in info.any_role_failure


async def test_mooncake_on_both_sides_gives_its_ids_and_is_sent_no_leg():
    with Server({"/query": {0: {"engine_id": "e"}}}) as bootstrap:
        port = bootstrap.server_port
        routes = showing(connector("MooncakeConnector"), VLLM_MOONCAKE_BOOTSTRAP_PORT=port)
        info, legs = await detected(routes | PREFILLS)
    assert (info.any_role, info.engine_ids, info.bootstrap_port, legs) == (True, ("e",), port, 0)


@pytest.mark.parametrize("engine", [VLLM, TRTLLM])
@pytest.mark.parametrize(
    "answer",
    [400, "[", {"kv_transfer_params": None, "choices": [{}]}, {"kv_transfer_params": {}}],
)
async def test_a_prefill_leg_without_a_usable_answer_fails_the_check(engine, answer):
    info, legs = await detected(engine | {COMPLETIONS: lambda _: answer})
    assert (info.any_role, info.open_question, legs) == (False, None, 1)
    assert "prefill leg" in info.any_role_failure


@pytest.mark.parametrize("status", [400, 500])
async def test_a_tensorrt_llm_that_only_prefills_fails_the_check_for_good(status):
    def answer(body):
        prefills = body["disaggregated_params"]["request_type"] == "context_only"
        return (
            {"choices": [{"disaggregated_params": {"ctx_request_id": 1}}]} if prefills else status
        )

    info, _ = await detected(TRTLLM | {COMPLETIONS: answer})
    assert (info.any_role, info.open_question) == (False, None)
    assert "decode leg" in info.any_role_failure


async def test_a_busy_engine_is_tried_again_and_so_is_one_that_has_restarted(monkeypatch):
    monkeypatch.setattr(detection, "QUESTION_PAUSES", (0, 0))
    async with control_client(None) as client:
        with Server(VLLM | {COMPLETIONS: lambda _: 503, "/server_info": 500}) as server:
            detector = Detector(client, server.url, None, Hints(any_role=True))
            info = await detector.detect()
            assert "yet to be answered" in info.any_role_failure
            server.routes |= PREFILLS
            for _ in range(3):  # Another question stays open, and must not repeat the trial.
                info = await detector.refresh(info)
            assert (info.any_role, info.any_role_failure, len(server.posts)) == (True, "", 2)
            server.routes[COMPLETIONS] = lambda _: 400
            assert not (await detector.detect()).any_role


@pytest.mark.parametrize("routes", [sglang(), {"/v1/models": listing("someone", "m")}])
async def test_engines_with_fixed_roles_are_refused(routes):
    with pytest.raises(DetectionError, match="--role any is for vLLM and TensorRT-LLM"):
        await detected(routes)
