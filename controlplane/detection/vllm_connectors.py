"""Which KV connector a vLLM server has, and what that lets it do.

A connector either hands requests off between workers, or is only a further cache. Muster can drive
the hand-offs of NIXL and Mooncake. A server with any other is refused by name, unless the user
makes it an aggregated worker. Only NIXL shows in the metrics, so the others are known from the
server's configuration, from its command line, or from `--kv-connector`.
"""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from controlplane.detection.client import InfoClient
from controlplane.detection.info import DetectionError, EngineInfo, Hints, NoAnswer, NoHandOff
from controlplane.net.urls import authority, host_and_port
from controlplane.workers import Role

BOOTSTRAP_PORT = 8998  # The default of `VLLM_MOONCAKE_BOOTSTRAP_PORT`.

_MOONCAKE = "MooncakeConnector"
# By how they move blocks. Only the same two can exchange any.
_HANDOFFS = {
    "NixlConnector": "nixl",
    "NixlPullConnector": "nixl",
    "NixlPushConnector": "nixl-push",
    _MOONCAKE: "mooncake",
}
_CACHES = frozenset({
    "FlexKVConnectorV1", "HF3FSKVConnector", "HiSparseConnector", "LMCacheConnectorV1",
    "LMCacheConnectorV1Dynamic", "LMCacheMPConnector", "MooncakeStoreConnector",
    "OffloadingConnector", "SimpleCPUOffloadConnector",
})  # fmt: skip
_SIDES: dict[str | None, Role] = {"kv_producer": Role.PREFILL, "kv_consumer": Role.DECODE}

_NIXL_METRIC = "vllm:nixl_"
_LATER_METRIC = "vllm:external_prefix_cache_queries"  # Every server has it since NIXL has metrics.
_ADVICE = "pass --role aggregated to use it without hand-offs"


class _Extras(msgspec.Struct):
    connectors: list["TransferConfig"] = []


class TransferConfig(msgspec.Struct):
    """vLLM's `--kv-transfer-config`."""

    kv_connector: str | None = None
    kv_role: str | None = None
    engine_id: str | None = None
    kv_connector_extra_config: _Extras | None = None

    def parts(self) -> list["TransferConfig"]:
        """The connectors that do the work: a MultiConnector only holds others."""
        if self.kv_connector == "MultiConnector" and (extras := self.kv_connector_extra_config):
            return [part for each in extras.connectors for part in each.parts()]
        return [self] if self.kv_connector else []

    def called(self, name: str) -> "TransferConfig":
        """With the user's name for its connector. Its side and its id still hold."""
        is_listed = any(part.kv_connector == name for part in self.parts())
        return self if is_listed else TransferConfig(name, self.kv_role, self.engine_id)


class _Registered(msgspec.Struct):
    engine_id: str


def judge_by_metrics(
    server: InfoClient, info: EngineInfo, hints: Hints, metrics: str
) -> EngineInfo:
    """For a server that has not named its connector. One too old to show NIXL is believed."""
    if _NIXL_METRIC in metrics:
        return replace(info, role=None)
    if hints.any_role:  # It may have Mooncake's consumer, which a trial would kill.
        raise NoHandOff(
            "it shows no NixlConnector: start it with --kv-transfer-config, and if that is so "
            "already, have the agent run its command, so that it sees the connector"
        )
    if hints.role and _LATER_METRIC in metrics:
        advice = (
            f"this vLLM server is to be a {hints.role} worker, but has no NixlConnector and does "
            "not say which connector it has: start it with --kv-transfer-config, and unless "
            "that names NixlConnector, run an agent beside it that has the name as --kv-connector"
        )
        if server.open_question:
            raise NoAnswer(f"{server.open_question}, and {advice}")
        raise DetectionError(advice)
    return info


async def describe(
    server: InfoClient,
    info: EngineInfo,
    hints: Hints,
    transfer: TransferConfig,
    environment: Mapping[str, Any],
) -> EngineInfo:
    handoff = _handoff(transfer, is_needed=hints.any_role or hints.role is not None)
    if handoff is None:
        return info
    if hints.any_role:
        _require_both_sides(handoff, transfer.kv_role)
    traits = info.kv_traits | {"connector": _HANDOFFS[str(handoff.kv_connector)]}
    info = replace(info, role=None, kv_traits=traits)
    if handoff.kv_connector != _MOONCAKE:
        return info
    if hints.role and _SIDES.get(handoff.kv_role, hints.role) is not hints.role:
        # The first leg for the other side would end the engine's process.
        raise DetectionError(
            f"this vLLM server's {_MOONCAKE} is a {handoff.kv_role}, so it cannot be a "
            f"{hints.role} worker: check --role"
        )
    info = replace(info, pairing=f"{info.pairing}/mooncake")  # Records without traits mean NIXL.
    if hints.role is not Role.PREFILL and not hints.any_role:
        return info
    port = environment.get("VLLM_MOONCAKE_BOOTSTRAP_PORT", BOOTSTRAP_PORT)
    port = int(hints.overrides.get("bootstrap_port", port))
    ids = await _engine_ids(server, port, info.dp_ranks, handoff.engine_id or transfer.engine_id)
    if hints.overrides.get("dp_ranks", len(ids)) != len(ids):
        raise DetectionError(
            f"--dp-ranks must be {len(ids)}, since decode names the rank to pull from"
        )
    return replace(info, bootstrap_port=port, engine_ids=ids, dp_ranks=len(ids))


def _require_both_sides(handoff: TransferConfig, outer_role: str | None) -> None:
    """Mooncake's connector ends the engine's process on a leg for the other side.

    NIXL's takes either, but only for a consumer does vLLM's scheduler keep a pull from filling
    blocks that a step still writes to. A consumer may prefill, if the trial shows that it does.
    """
    if handoff.kv_connector == _MOONCAKE and handoff.kv_role != "kv_both":
        side = f"a {handoff.kv_role}" if handoff.kv_role else "not known to be a kv_both"
        raise NoHandOff(
            f"its {_MOONCAKE} is {side}: start it as a kv_both, and have the agent run its command"
        )
    if "kv_producer" in (handoff.kv_role, outer_role):
        raise NoHandOff(
            f"its {handoff.kv_connector} is a kv_producer, which cannot decode safely: start it "
            "as a kv_both"
        )


def _handoff(transfer: TransferConfig, *, is_needed: bool) -> TransferConfig | None:
    """The connector that hands off, if there is one. Raises if it is of no use."""
    parts = transfer.parts()
    handoffs = [part for part in parts if part.kv_connector in _HANDOFFS]
    for part in parts:
        # A cache that only stores or only loads is one side of a hand-off of its own kind.
        only_cache = part.kv_connector in _CACHES and (handoffs or part.kv_role not in _SIDES)
        if part not in handoffs and not only_cache:
            raise NoHandOff(
                f"Muster cannot hand requests off through vLLM's {part.kv_connector}: start the "
                f"server with NixlConnector or {_MOONCAKE}, or {_ADVICE}"
            )
    names = " and ".join(str(part.kv_connector) for part in handoffs or parts) or "no connector"
    if len(handoffs) > 1 or (is_needed and not handoffs):
        raise NoHandOff(
            f"this vLLM server has {names}, but a hand-off needs either NixlConnector or "
            f"{_MOONCAKE}: change its --kv-transfer-config, or {_ADVICE}"
        )
    return handoffs[0] if handoffs else None


async def _engine_ids(
    server: InfoClient, port: int, ranks: int, own_id: str | None
) -> tuple[str, ...]:
    """Each rank's id, from the bootstrap server with which a prefill worker's ranks register."""
    bootstrap = server.at("http://" + authority(host_and_port(server.url)[0], port))
    advice = "is --bootstrap-port the engine's VLLM_MOONCAKE_BOOTSTRAP_PORT?"
    try:
        registered = await bootstrap.json("/query", dict[int, _Registered]) or {}
    except NoAnswer as failure:
        raise NoAnswer(f"{failure}: {advice}") from None
    ids = tuple(registered[rank].engine_id for rank in sorted(registered))
    if len(ids) < ranks:
        raise NoAnswer(f"{bootstrap.url}/query knows {len(ids)} of {ranks} ranks: {advice}")
    if not all(each.startswith(own_id or "") for each in ids):
        raise DetectionError(f"{bootstrap.url} belongs to another engine: {advice}")
    return ids
