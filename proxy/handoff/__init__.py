"""How a job reaches its workers. Each engine's field names stand in that engine's module alone."""

from collections.abc import Awaitable

from controlplane.workers import Engine
from proxy.fields import Fields, check_copied, raw, read, without
from proxy.handoff.attempt import Attempt
from proxy.handoff.contract import Answer, Contract
from proxy.handoff.sglang import DualDispatch
from proxy.handoff.trtllm import TensorRtLlm
from proxy.handoff.vllm import Vllm

CONTRACTS: dict[Engine, Contract] = {
    Engine.TRTLLM: TensorRtLlm(),
    Engine.VLLM: Vllm(),
    Engine.SGLANG: DualDispatch(default_max_tokens=16),
    Engine.LIGHTLLM: DualDispatch(default_max_tokens=None),  # Through its agent's bridge.
    Engine.OPENAI: Contract(),
}

_RESERVED = frozenset(name for contract in CONTRACTS.values() for name in contract.reserved)


def hand_off(attempt: Attempt) -> Awaitable[Answer]:
    """Send the job to the workers that it was placed on."""
    context, generation = attempt.placement.context, attempt.placement.generation
    contract = CONTRACTS[generation.worker.engine]
    if context is None:
        return contract.alone(attempt, generation)
    return contract.paired(attempt, context)


def drop_handoff_fields(fields: Fields) -> Fields:
    """They tell a worker where to connect, and a wrong one can kill it: no client may set them."""
    if "vllm_xargs" in fields:  # vLLM merges this object with its own hand-off fields.
        check_copied("vllm_xargs", len(fields["vllm_xargs"]))
        extras = read(fields, "vllm_xargs", Fields) or {}
        fields = fields | {"vllm_xargs": raw(without(extras, *_RESERVED))}
    return fields if _RESERVED.isdisjoint(fields) else without(fields, *_RESERVED)
