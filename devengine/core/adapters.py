"""The LoRA adapters that a worker has loaded."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from devengine.core.errors import Refused

MAX_ADAPTERS = 1024  # Far more than a real worker has the memory for.


@dataclass(frozen=True, slots=True)
class Adapter:
    name: str
    path: str  # Stands for the weights, and is never opened: one path, one set of answers.
    number: int  # Counts the worker's loads from 1.
    cache_key: str


class Adapters:
    def __init__(self, *, supported: bool) -> None:
        self.reloads_keep_cache = True  # Whether an adapter that comes back finds its old blocks.
        self._supported = supported
        self._loaded: dict[str, Adapter] = {}
        self._numbers = itertools.count(1)

    def __iter__(self) -> Iterator[Adapter]:
        return iter(self._loaded.values())

    def get(self, name: str | None) -> Adapter | None:
        return self._loaded.get(name or "")

    def load(self, name: str, path: str) -> None:
        if not self._supported:
            raise Refused("Only the simulated model takes LoRA adapters")
        if len(self._loaded) >= MAX_ADAPTERS:
            raise Refused(f"At most {MAX_ADAPTERS} LoRA adapters can be loaded")
        number = next(self._numbers)
        cache_key = repr((name, path) if self.reloads_keep_cache else (name, path, number))
        self._loaded[name] = Adapter(name, path, number, cache_key)

    def unload(self, name: str) -> None:
        del self._loaded[name]
