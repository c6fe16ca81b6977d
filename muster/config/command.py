"""A click command whose defaults come from the files that its own flags name."""

from typing import Any

import click
from click.core import ParameterSource

from controlplane.net.serving import is_loopback
from controlplane.store import EtcdSettings
from muster.config.sources import Layer
from muster.config.spellings import respell
from muster.config.trtllm import read_files

# sglang-router waits this long for its workers, where TensorRT-LLM's proxy waits 180 s.
LIST_START_TIMEOUT = 1800.0

_ADMIN_ON_LOOPBACK = (
    "There is no --cluster-secret, so the admin port stays on loopback. Proxies, monitors and "
    "agents on other hosts cannot share load, KV events or timings with this proxy, nor see when "
    "it has drained a worker, and /metrics cannot be scraped from there"
)

_EXPLICIT = (ParameterSource.COMMANDLINE, ParameterSource.ENVIRONMENT)


class LayeredCommand(click.Command):
    """Parses twice: to learn what was given, and again with the files' values as defaults.

    The context's `obj` is the `Layer`.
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
        layer = Layer({str(param.name): param.type for param in self.params}, given)
        if ignored:
            layer.notes.append(f"These flags are ignored: {', '.join(ignored)}")
        read_files(layer)
        _choose_defaults(layer)
        layered = extra | {"default_map": layer.defaults, "obj": layer}
        return super().make_context(info_name, args, parent, **layered)


def _choose_defaults(layer: Layer) -> None:
    """Those that depend on how the proxy was started."""
    if not layer.stands_alone:
        if not (layer.value("store") or layer.value("serve_cluster_storage")):
            layer.defaults["etcd"] = EtcdSettings.LOCAL
        return
    layer.defaults["monitor"] = True
    if layer.lists_workers:
        layer.defaults["server_start_timeout"] = LIST_START_TIMEOUT
    exposed = layer.value("host") and not is_loopback(layer.value("host"))
    if exposed and not (layer.value("cluster_secret") or layer.value("admin_host")):
        layer.defaults["admin_host"] = "127.0.0.1"
        layer.notes.append(_ADMIN_ON_LOOPBACK)
