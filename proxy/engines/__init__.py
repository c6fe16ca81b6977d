"""How a job reaches its workers. Each engine's field names stand in that engine's module alone."""

from collections.abc import Awaitable

from controlplane.capabilities import Engine
from proxy.engines.adapter import Answer, EngineAdapter
from proxy.engines.sglang import DualDispatch
from proxy.engines.trtllm import TensorRtLlm
from proxy.engines.vllm import Vllm
from proxy.lifecycle.attempt import Attempt
from proxy.protocol.fields import Fields, check_copied, raw, read, without

CONTRACTS: dict[Engine, EngineAdapter] = {
    Engine.TRTLLM: TensorRtLlm(),
    Engine.VLLM: Vllm(),
    Engine.SGLANG: DualDispatch(default_max_tokens=16),
    Engine.LIGHTLLM: DualDispatch(default_max_tokens=None),  # Through its agent's bridge.
    Engine.OPENAI: EngineAdapter(),
}

_RESERVED = frozenset(name for contract in CONTRACTS.values() for name in contract.reserved)


def hand_off(attempt: Attempt) -> Awaitable[Answer]:
    """Send the job to the workers that it was placed on."""
    context, generation = attempt.placement.prefill, attempt.placement.decode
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
