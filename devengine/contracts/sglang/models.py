"""The names that an SGLang worker answers to.

It checks no name. Only what follows a colon selects a LoRA adapter, so the name under which an
adapter is listed gets the base model's answer.
"""

import time
from collections.abc import Mapping
from typing import Any

import msgspec

from devengine.contracts.contract import Json, convert, decode
from devengine.core.adapters import MAX_ADAPTERS, Adapter
from devengine.core.errors import Refused
from devengine.core.worker import Worker
from devengine.server import Exchange, Response, json_response
from devengine.settings import Settings


class _Choice(msgspec.Struct):
    lora_path: str | None = None  # An adapter's name, despite what it is called.


class _Unload(msgspec.Struct):
    lora_name: str


class _Load(_Unload):
    lora_path: str


class Models:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._name = worker.settings.served_model_name
        self._adapters = worker.adapters
        self._adapters.reloads_keep_cache = False
        self._unloaded: dict[str, str] = {}  # Paths by name: a request loads such an adapter again.

    def adapter_for(self, model: str | None, fields: Mapping[str, Any]) -> Adapter | None:
        name = self._after_colon(model or "") or convert(fields, _Choice).lora_path
        if name and not self._adapters.get(name):
            if name not in self._unloaded:
                raise Refused(f"Got LoRA adapter that has never been loaded: {name}")
            self._adapters.load(name, self._unloaded[name])
        return self._adapters.get(name)

    def cards(self) -> list[Json]:
        return [
            _card(self._name, self._name, None, self._worker.max_length),
            *(_card(each.name, each.path, self._name, None) for each in self._adapters),
        ]

    async def load(self, exchange: Exchange) -> Response:
        body = decode(exchange.body, _Load)
        if self._adapters.get(body.lora_name):
            return self._outcome(f"The adapter {body.lora_name} is already loaded")
        self._adapters.load(body.lora_name, body.lora_path)
        return self._outcome()

    async def unload(self, exchange: Exchange) -> Response:
        name = decode(exchange.body, _Unload).lora_name
        if not (adapter := self._adapters.get(name)):
            return self._outcome(f"The adapter {name} is not loaded")
        self._unloaded[name] = adapter.path
        if len(self._unloaded) > MAX_ADAPTERS:
            del self._unloaded[next(iter(self._unloaded))]
        self._adapters.unload(name)
        return self._outcome()

    def _after_colon(self, model: str) -> str:
        """The served name may have colons of its own."""
        rest = model.removeprefix(self._name) if f"{model}:".startswith(f"{self._name}:") else model
        return rest.partition(":")[2].strip()

    def _outcome(self, error: str = "") -> Response:
        loaded = None if error else {each.name: each.path for each in self._adapters}
        outcome = {"success": not error, "error_message": error, "loaded_adapters": loaded}
        return json_response(outcome, 400 if error else 200)


def default_temperature(settings: Settings, *, chat: bool) -> float | None:
    """The model's own defaults reach only chats."""
    if settings.generation_config is None:
        return None
    return settings.generation_config.temperature if chat else 1


def _card(name: str, root: str, parent: str | None, max_length: int | None) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "sglang",
        "root": root,
        "parent": parent,
        "max_model_len": max_length,
    }
