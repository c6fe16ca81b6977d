"""Where a proxy's settings come from: flags and variables first, then files, then defaults."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import click

from controlplane.workers import Role
from muster.config.document import Convert, Document
from proxy.app.static import StaticWorker
from proxy.routing.settings import MinimalInstances, PolicySettings, RoutingSettings

FILE_FLAGS = ("config", "metadata_server_config_file")
LIST_FLAGS = ("prefill", "decode", "worker_urls")


@dataclass
class ConfigSources:
    """What the user gave and what the files say. Flags go by their parameters' names."""

    types: Mapping[str, click.ParamType[Any]]  # Of every flag.
    given: Mapping[str, Any]  # On the command line or in the environment.
    defaults: dict[str, Any] = field(default_factory=dict)
    # The files can also set these, for which there is no flag.
    policies: dict[Role, dict[str, Any]] = field(default_factory=dict)
    minimal_instances: MinimalInstances = field(default_factory=MinimalInstances)
    workers: list[StaticWorker] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # To log, once logging is set up.

    @property
    def lists_workers(self) -> bool:
        return any(flag in self.given for flag in LIST_FLAGS)

    @property
    def stands_alone(self) -> bool:
        """Whether it was started like a router that needs no other process."""
        return self.lists_workers or any(flag in self.given for flag in FILE_FLAGS)

    def value(self, flag: str) -> Any:
        """None if neither the user nor a file has set it."""
        return self.given.get(flag, self.defaults.get(flag))

    def converter(self, flag: str) -> Convert:
        kind = self.types[flag]
        if isinstance(kind, click.Choice):
            return lambda text: kind(text.strip().lower().replace("-", "_"))
        return kind

    def take(self, document: Document, flags: Mapping[str, str], section: str = "") -> None:
        """Make each key's value the default of its flag."""
        for key, flag in flags.items():
            if (value := document.take(section + key, self.converter(flag))) is not None:
                self.defaults[flag] = value

    def routing(self, flagged: RoutingSettings) -> RoutingSettings:
        return replace(
            flagged,
            context=self._policy(Role.PREFILL, flagged.context),
            generation=self._policy(Role.DECODE, flagged.generation),
            minimal_instances=self.minimal_instances,
        )

    def _policy(self, role: Role, flagged: PolicySettings) -> PolicySettings:
        overruled = set(self.given)
        if overruled & {"router", f"{role}_router"}:
            overruled.add("name")
        filed = self.policies.get(role, {})
        return replace(flagged, **{key: filed[key] for key in filed.keys() - overruled})
