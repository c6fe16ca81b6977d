"""The `context_servers` and `generation_servers` sections of TensorRT-LLM's file."""

from dataclasses import dataclass
from typing import Any

import click

from controlplane.net.urls import base_url
from controlplane.workers import Role
from muster.config.document import Convert, Document
from muster.config.layer import Layer
from proxy.routing.settings import PolicyName

# For each of a policy's settings, the keys that give it. The first that is present counts.
POLICY_KEYS = {
    "max_batch_size": ("max_batch_size", "router.max_batch_size"),
    "tokens_per_block": ("router.tokens_per_block", "kv_cache_config.tokens_per_block"),
    "use_tokens": ("router.use_tokens",),
    "load_weight": ("router.load_weight",),
    "load_cap": ("router.load_cap",),
    "track_routed_blocks": ("router.track_routed_blocks",),
}
TOKENIZER_KEYS = ("router.tokenizer_dir", "router.model_path")


@dataclass(frozen=True)
class RoleSection:
    document: Document
    layer: Layer
    role: Role

    @property
    def name(self) -> str:
        return f"{self.role}_servers"

    def policy(self) -> dict[str, Any]:
        found = {
            setting: self._first(keys, self.layer.converter(setting))
            for setting, keys in POLICY_KEYS.items()
        }
        found["name"] = self._take("router.type", self._policy_name) or PolicyName.ROUND_ROBIN
        return {setting: value for setting, value in found.items() if value is not None}

    def tokenizer(self) -> str | None:
        name: str | None = self._first(TOKENIZER_KEYS, str)
        return name

    def urls(self) -> list[str]:
        urls = self.document.take_list(f"{self.name}.urls", base_url)
        count = self._take("num_instances", click.IntRange(min=0))
        if urls and count not in (None, len(urls)):
            problem = f"it lists {len(urls)}, but `num_instances` is {count}"
            raise self.document.error(f"{self.name}.urls", problem)
        return urls

    def _policy_name(self, text: str) -> PolicyName:
        if text.strip().lower() != "conversation":
            return PolicyName(self.layer.converter("router")(text))
        self.layer.notes.append(
            f"{self.document.path}: {self.name} are routed by kv_cache_aware in place of "
            "conversation: a conversation returns to its worker by its prefix, not by its id"
        )
        return PolicyName.KV_CACHE_AWARE

    def _first(self, keys: tuple[str, ...], convert: Convert) -> Any:
        values = [self._take(key, convert) for key in keys]
        return next((value for value in values if value is not None), None)

    def _take(self, key: str, convert: Convert) -> Any:
        """A key at the top level stands for both roles."""
        own = self.document.take(f"{self.name}.{key}", convert)
        shared = self.document.take(key, convert)
        if None not in (own, shared) and own != shared:
            problem = f"it is {own}, but `{key}` at the top level is {shared}"
            raise self.document.error(f"{self.name}.{key}", problem)
        return shared if own is None else own
