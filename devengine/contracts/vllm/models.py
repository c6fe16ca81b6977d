"""The names that a vLLM worker answers to: its model's, and its LoRA adapters'."""

import secrets
import time

import msgspec

from devengine.contracts.contract import Json, decode
from devengine.core.adapters import Adapter
from devengine.core.errors import Refused
from devengine.core.worker import Worker
from devengine.server import Exchange, Response

_PERMISSIONS = {
    "allow_create_engine": False,
    "allow_sampling": True,
    "allow_logprobs": True,
    "allow_search_indices": False,
    "allow_view": True,
    "allow_fine_tuning": False,
    "organization": "*",
    "group": None,
    "is_blocking": False,
}


class _Unload(msgspec.Struct):
    lora_name: str


class _Load(_Unload):
    lora_path: str
    load_inplace: bool = False


class Models:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._adapters = worker.adapters
        self._names = (worker.settings.served_model_name, *worker.settings.served_model_alias)

    def adapter_for(self, name: str | None) -> Adapter | None:
        """None is the base model, which also answers a request that names nothing."""
        adapter = self._adapters.get(name)
        if name and not adapter and name not in self._names:
            raise Refused(f"The model `{name}` does not exist.", 404, param="model")
        return adapter

    def cards(self) -> list[Json]:
        worker = self._worker
        return [
            *(_card(name, worker.model.path, None, worker.max_length) for name in self._names),
            *(_card(each.name, each.path, self._names[0], None) for each in self._adapters),
        ]

    async def load(self, exchange: Exchange) -> Response:
        body = decode(exchange.body, _Load)
        name = body.lora_name
        if not (name and body.lora_path):
            raise Refused("`lora_name` and `lora_path` are both required")
        if name in self._names:
            raise Refused(f"'{name}' is a name of the base model")
        if self._adapters.get(name) and not body.load_inplace:
            raise Refused(f"The adapter '{name}' has already been loaded")
        self._adapters.load(name, body.lora_path)
        return Response(f"Success: LoRA adapter '{name}' added successfully.".encode())

    async def unload(self, exchange: Exchange) -> Response:
        name = decode(exchange.body, _Unload).lora_name
        if not self._adapters.get(name):
            raise Refused(f"The adapter '{name}' is not loaded", 404)
        self._adapters.unload(name)
        return Response(f"Success: LoRA adapter '{name}' removed successfully.".encode())


def _card(name: str, root: str, parent: str | None, max_length: int | None) -> Json:
    now = int(time.time())
    permission = {"id": f"modelperm-{secrets.token_hex(8)}", "object": "model_permission"}
    return {
        "id": name,
        "object": "model",
        "created": now,
        "owned_by": "vllm",
        "root": root,
        "parent": parent,
        "max_model_len": max_length,
        "permission": [permission | {"created": now} | _PERMISSIONS],
    }
