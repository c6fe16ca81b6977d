"""How a request names a LoRA adapter.

vLLM and most other servers take the adapter's name as `model`, and ignore `lora_path`. SGLang is
the reverse: it ignores a `model` that is only an adapter's name, and takes `model:adapter` or
`lora_path`. Either answers the other's spelling from the base model, with no error. So clients may
use any spelling, and each worker gets its own.
"""

from functools import lru_cache

from controlplane.capabilities import Engine
from controlplane.workers import Worker
from proxy.protocol.errors import bad_field
from proxy.protocol.fields import Fields, raw, read, without

FIELD = "lora_path"


def named_in(fields: Fields) -> str:
    """The adapter that one sequence's `lora_path` names, or nothing."""
    value = read(fields, FIELD, str | list[str | None])
    names = {name or "" for name in value} if isinstance(value, list) else {value or ""}
    if len(names) > 1:
        raise bad_field(FIELD, "names several adapters for what one worker must answer at once")
    return names.pop() if names else ""


@lru_cache(maxsize=64)  # More than there are routes.
def able_engines(path: bytes, is_listed: bool) -> frozenset[Engine]:
    """Those that would apply an adapter on this route. Without `lora_path`, they must list it."""
    route = path.decode()
    return Engine.which(
        lambda can: route in can.lora_path_routes if can.lora_path_routes else is_listed
    )


def spelled_for(worker: Worker, fields: Fields, lora: str) -> Fields:
    if not worker.engine.can.lora_path_routes:
        return without(fields, FIELD) | {"model": raw(lora)}
    # The native route and old releases read only the field, and otherwise `model` outranks it.
    return fields | {"model": raw(f"{worker.model}:{lora}"), FIELD: raw(lora)}
