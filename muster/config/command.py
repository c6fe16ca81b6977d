"""A click command whose defaults come from the files that its own flags name."""

from typing import Any

import click
from click.core import ParameterSource

from controlplane.net.serving import is_loopback
from controlplane.store import EtcdSettings
from muster.config.sources import ConfigSources
from muster.config.spellings import respell
from muster.config.trtllm import read_files
from muster.flags.default_store import default_store
from muster.flags.groups import GroupedCommand
from muster.flags.shared import STORE_PARAMETERS

# sglang-router waits this long for its workers, where TensorRT-LLM's proxy waits 180 s.
LIST_START_TIMEOUT = 1800.0

_ADMIN_ON_LOOPBACK = (
    "There is no --cluster-secret, so the admin port stays on loopback. Proxies, monitors and "
    "agents on other hosts cannot share load, KV events or timings with this proxy, nor see when "
    "it has drained a worker, and /metrics cannot be scraped from there"
)

_EXPLICIT = (ParameterSource.COMMANDLINE, ParameterSource.ENVIRONMENT)


class ConfigFileCommand(GroupedCommand):
    """Parses twice: to learn what was given, and again with the files' values as defaults.

    The context's `obj` is the `ConfigSources`.
    """

    def make_context(
        self,
        info_name: str | None,
        args: list[str],
        parent: click.Context | None = None,
        **extra: Any,
    ) -> click.Context:
        args, ignored = respell(args)
        first = super().make_context(info_name, list(args), parent, **extra)
        given = {
            k: v for k, v in first.params.items() if first.get_parameter_source(k) in _EXPLICIT
        }
        sources = ConfigSources({str(param.name): param.type for param in self.params}, given)
        if ignored:
            sources.notes.append(f"These flags are ignored: {', '.join(ignored)}")
        read_files(sources)
        _choose_defaults(sources)
        with_defaults = extra | {"default_map": sources.defaults, "obj": sources}
        return super().make_context(info_name, args, parent, **with_defaults)


def _choose_defaults(sources: ConfigSources) -> None:
    """Set the defaults that depend on how the proxy was started."""
    if not sources.stands_alone:
        if sources.value("store") or sources.value("serve_cluster_storage"):
            return
        if sources.given.keys() & STORE_PARAMETERS:
            sources.defaults["etcd"] = EtcdSettings.LOCAL
        else:
            name, url = default_store()
            sources.defaults[name.removeprefix("--")] = url
        return
    sources.defaults["monitor"] = True
    if sources.lists_workers:
        sources.defaults["server_start_timeout"] = LIST_START_TIMEOUT
    exposed = sources.value("host") and not is_loopback(sources.value("host"))
    if exposed and not (sources.value("cluster_secret") or sources.value("admin_host")):
        sources.defaults["admin_host"] = "127.0.0.1"
        sources.notes.append(_ADMIN_ON_LOOPBACK)
