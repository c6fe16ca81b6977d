import json

import pytest

from controlplane.detection import DetectionError, NoAnswer
from controlplane.workers import Role
from tests.controlplane.detection.servers import PLAIN_VLLM, Server, info_from


def connector(name, role="kv_both", **fields):
    return {"kv_connector": name, "kv_role": role} | fields


def multi(*connectors):
    return connector("MultiConnector", kv_connector_extra_config={"connectors": connectors})


def showing(config, **environment):
    """A vLLM in development mode."""
    reported = {"vllm_config": {"kv_transfer_config": config}, "vllm_env": environment}
    return PLAIN_VLLM | {"/server_info": reported}


async def worker_with(config, role):
    """It is the same whether the server shows its configuration, or its command line has it."""
    found = []
    command = ["vllm", "serve", "--kv-transfer-config", json.dumps(config)]
    for routes, words in ((showing(config), ()), (PLAIN_VLLM, command)):
        try:
            info = await info_from(routes, command=words, role=role)
            found.append(info.worker(id="w", url="http://h:1", role=role).role)
        except DetectionError as refusal:
            found.append(
                f"{'NoAnswer' if isinstance(refusal, NoAnswer) else 'DetectionError'}: {refusal}"
            )
    assert found[0] == found[1]
    return found[0]


NIXL, LMCACHE = connector("NixlConnector"), connector("LMCacheConnectorV1")


@pytest.mark.parametrize(
    ("config", "role"),
    [
        (connector("OffloadingConnector"), None),
        (LMCACHE, None),
        (NIXL, Role.PREFILL),
        (multi(NIXL, LMCACHE), Role.PREFILL),
        (multi(connector("MooncakeStoreConnector", "kv_consumer"), NIXL), Role.DECODE),
        (connector("MooncakeConnector", "kv_consumer"), Role.DECODE),
        (connector("MoRIIOConnector", "kv_producer"), Role.AGGREGATED),
    ],
)
async def test_a_connector_that_suits_the_role_is_accepted(config, role):
    assert await worker_with(config, role) is (role or Role.AGGREGATED)


@pytest.mark.parametrize(
    ("config", "role", "named"),
    [
        (connector("MoRIIOConnector", "kv_producer"), Role.PREFILL, "MoRIIOConnector"),
        (connector("MoRIIOConnector", "kv_consumer"), None, "MoRIIOConnector"),
        (multi(LMCACHE, connector("P2pNcclConnector")), None, "P2pNcclConnector"),
        (connector("LMCacheConnectorV1", "kv_producer"), None, "LMCacheConnectorV1"),
        (LMCACHE, Role.PREFILL, "LMCacheConnectorV1"),
        (multi(NIXL, connector("MooncakeConnector")), Role.DECODE, "and MooncakeConnector"),
        (connector("MooncakeConnector", "kv_producer"), None, "--role"),
        (connector("MooncakeConnector", "kv_producer"), Role.DECODE, "kv_producer"),
        (multi(NIXL, LMCACHE), None, "--role"),
    ],
)
async def test_any_other_is_refused_by_name(config, role, named):
    refusal = await worker_with(config, role)
    assert refusal.startswith("DetectionError")
    assert named in refusal


async def test_a_server_that_shows_no_connector_needs_the_flag_for_a_hand_off():
    with pytest.raises(DetectionError, match="--kv-connector"):
        await info_from(PLAIN_VLLM, role=Role.DECODE)
    with pytest.raises(DetectionError, match="no connector"):
        await info_from(showing(None), role=Role.DECODE)
    info = await info_from(PLAIN_VLLM, role=Role.DECODE, connector="MooncakeConnector")
    assert info.pairing == "0.32.0/mooncake"
    too_old_to_tell = {"/metrics": 'vllm:num_requests_running{engine="0"} 0.0'}
    assert (await info_from(PLAIN_VLLM | too_old_to_tell, role=Role.DECODE)).pairing == "0.32.0"


async def test_the_flag_does_not_hide_a_connectors_side():
    producer = showing(connector("MooncakeConnector", "kv_producer"))
    with pytest.raises(DetectionError, match="kv_producer"):
        await info_from(producer, role=Role.DECODE, connector="MooncakeConnector")


async def test_a_mooncake_prefill_worker_has_its_ranks_ids_from_its_own_bootstrap_server():
    with Server({}) as bootstrap:
        config = connector("MooncakeConnector", "kv_producer", engine_id="e")
        routes = showing(config, VLLM_MOONCAKE_BOOTSTRAP_PORT=bootstrap.server_port)
        for not_yet in (500, 404, {}):
            bootstrap.routes["/query"] = not_yet
            with pytest.raises(NoAnswer, match="--bootstrap-port"):
                await info_from(routes, role=Role.PREFILL)
        bootstrap.routes["/query"] = {0: {"engine_id": "other"}}
        with pytest.raises(DetectionError, match="another engine"):
            await info_from(routes, role=Role.PREFILL)
        bootstrap.routes["/query"] = {1: {"engine_id": "e_dp1"}, 0: {"engine_id": "e_dp0"}}
        info = await info_from(routes, role=Role.PREFILL)
        command = ["env", f"VLLM_MOONCAKE_BOOTSTRAP_PORT={bootstrap.server_port}", "vllm", "serve"]
        command += ["--kv-transfer-config", json.dumps(config)]
        assert await info_from(PLAIN_VLLM, command=command, role=Role.PREFILL) == info
        with pytest.raises(DetectionError, match="--dp-ranks must be 2"):
            await info_from(routes, role=Role.PREFILL, overrides={"dp_ranks": 1})
    assert (info.engine_ids, info.dp_ranks) == (("e_dp0", "e_dp1"), 2)
    assert info.bootstrap_port == bootstrap.server_port
