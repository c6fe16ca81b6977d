"""TensorRT-LLM's disaggregated-serving file, `-c`."""

import click

from controlplane.capabilities import Engine
from controlplane.net.urls import base_url, host_and_port
from controlplane.store import EtcdSettings
from controlplane.workers import Role
from muster.config.addresses import take_host
from muster.config.document import Document
from muster.config.layer import Layer
from muster.config.metadata import use_etcd
from muster.config.roles import RoleSection
from proxy.app.static import StaticWorker
from proxy.routing.settings import MinimalInstances

FLAGS = {
    "max_retries": "max_retries",
    "num_workers": "processes",
    "perf_metrics_max_requests": "perf_metrics_max_requests",
    "internal_request_auth_key": "handoff_key",
    "schedule_style": "schedule_style",
    "allow_request_chat_template": "allow_request_chat_template",
    "conditional_disagg_config.max_local_prefill_length": "max_local_prefill_length",
    "otlp_config.otlp_traces_endpoint": "otlp_endpoint",
}

GENERATION_FIRST = (
    "generation-first scheduling is not supported. Muster always runs the context leg first: "
    "use context_first"
)
GENERATION_ONLY = "the generation-only benchmark mode is not supported"

DEFAULT_PORT = 8000
_ROLES = (Role.PREFILL, Role.DECODE)


def read_disagg(document: Document, layer: Layer) -> None:
    _, host, port = take_host(document)
    # TensorRT-LLM listens on IPv4, whereas `localhost` may resolve to ::1 first.
    layer.defaults["host"] = "127.0.0.1" if host == "localhost" else host
    layer.defaults["port"] = DEFAULT_PORT if port is None else port
    layer.take(document, FLAGS)
    if "schedule_style" not in layer.given and layer.value("schedule_style") == "generation_first":
        raise document.error("schedule_style", GENERATION_FIRST)
    sections = [RoleSection(document, layer, role) for role in _ROLES]
    layer.policies = {section.role: section.policy() for section in sections}
    if tokenizers := [name for section in sections if (name := section.tokenizer())]:
        layer.defaults["tokenizer"] = tokenizers[0]


def read_cluster(document: Document, layer: Layer) -> None:
    """The `disagg_cluster` section."""
    store = document.take("disagg_cluster.cluster_uri", _cluster_store)
    if store is None:
        raise document.error("disagg_cluster.cluster_uri", "it is missing")
    if isinstance(store, EtcdSettings):
        use_etcd(document, layer, store, "disagg_cluster.")
    elif "etcd" not in layer.given:
        # The host cannot tell: workers may know the proxy by any name.
        own = host_and_port(store)[1] in (layer.defaults["port"], layer.value("port"))
        if layer.given.get("serve_cluster_storage", own):
            layer.defaults["serve_cluster_storage"] = True
        else:
            layer.defaults["store"] = store
    layer.defaults["cluster_name"] = document.take("disagg_cluster.cluster_name", str) or ""
    counts = (
        document.take(f"disagg_cluster.minimal_instances.{role}_servers", click.IntRange(min=0))
        for role in _ROLES
    )
    layer.minimal_instances = MinimalInstances(*(max(count or 0, 1) for count in counts))


def read_urls(document: Document, layer: Layer) -> None:
    context, generation = (RoleSection(document, layer, role).urls() for role in _ROLES)
    if not layer.given.keys() & {"etcd", "store"}:
        _require_both(document, context, generation)
    roles = dict.fromkeys(context, Role.PREFILL) | dict.fromkeys(generation, Role.DECODE)
    roles |= dict.fromkeys(set(context) & set(generation), Role.AGGREGATED)
    layer.workers = [StaticWorker(url, role) for url, role in roles.items()]
    layer.defaults["engine"] = Engine.TRTLLM


def _require_both(document: Document, context: list[str], generation: list[str]) -> None:
    if generation and not context:
        raise document.error("context_servers.urls", f"none is listed, and {GENERATION_ONLY}")
    if not generation:
        problem = "none is listed, and no `disagg_cluster`, -m or --etcd says where to find workers"
        raise document.error("generation_servers.urls", problem)


def _cluster_store(uri: str) -> EtcdSettings | str:
    """etcd's members, or the URL of an HTTP store."""
    is_etcd = uri.strip().lower().startswith("etcd://") or "," in uri
    if is_etcd or ("://" not in uri and uri.strip().endswith(":2379")):
        return EtcdSettings.parse(uri)
    return base_url(uri)
