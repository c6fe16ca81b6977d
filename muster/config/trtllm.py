"""TensorRT-LLM's two files: the disaggregated-serving file (`-c`) and the metadata file (`-m`).

Most keys become the default of a flag, by the tables below. Workers are found in one way only, the
first of these that is given: a `disagg_cluster` section, the etcd of the metadata file, workers
listed by flags, and the `urls` of each role. Keys that nothing read are logged as ignored.
"""

import os
import re
from dataclasses import dataclass
from typing import Any

import click

from controlplane.capabilities import Engine
from controlplane.net.urls import authority, base_url, host_and_port
from controlplane.store import EtcdSettings
from controlplane.workers import Role
from muster.config.document import Convert, Document
from muster.config.sources import FILE_FLAGS, ConfigSources
from proxy.app.static import StaticWorker
from proxy.routing.settings import MinimalInstances, PolicyName

DISAGG_FLAGS = {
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

METADATA_FLAGS = {"health_check_timeout": "probe_timeout", "record_auth_key": "record_auth_key"}

# A `disagg_cluster` section may have these too.
CREDENTIALS = {
    "user": "etcd_user",
    "password": "etcd_password",
    "ca_cert": "etcd_ca_cert",
    "cert_cert": "etcd_cert",
    "cert_key": "etcd_key",
}
_PAIRS = (("user", "password"), ("cert_cert", "cert_key"))


def read_files(sources: ConfigSources) -> None:
    disagg, metadata = (
        Document(sources.given[flag]) if flag in sources.given else None for flag in FILE_FLAGS
    )
    if not (disagg or metadata):
        return
    if disagg:
        read_disagg(disagg, sources)
    # Workers are found in one way only, in TensorRT-LLM's order of preference.
    if disagg and disagg.has("disagg_cluster"):
        read_cluster(disagg, sources)
    elif metadata:
        read_metadata(metadata, sources)
    elif disagg and not sources.lists_workers:
        read_urls(disagg, sources)
    _read_environment(sources)
    for document in filter(None, (disagg, metadata)):
        if untaken := document.untaken():
            sources.notes.append(f"{document.path}: these keys are ignored: {', '.join(untaken)}")


def _read_environment(sources: ConfigSources) -> None:
    if os.environ.get("TRTLLM_DISAGG_BENCHMARK_GEN_ONLY") == "1":
        raise click.ClickException(f"TRTLLM_DISAGG_BENCHMARK_GEN_ONLY=1: {GENERATION_ONLY}")
    if os.environ.get("TRTLLM_DISAGG_NO_RETRY") == "1":
        sources.defaults["max_retries"] = 0


def read_disagg(document: Document, sources: ConfigSources) -> None:
    _, host, port = take_host(document)
    # TensorRT-LLM listens on IPv4, whereas `localhost` may resolve to ::1 first.
    sources.defaults["host"] = "127.0.0.1" if host == "localhost" else host
    sources.defaults["port"] = DEFAULT_PORT if port is None else port
    sources.take(document, DISAGG_FLAGS)
    if origins := document.take_list("cors_origins", sources.converter("cors_origins")):
        sources.defaults["cors_origins"] = [",".join(each) for each in origins]
    if (
        "schedule_style" not in sources.given
        and sources.value("schedule_style") == "generation_first"
    ):
        raise document.error("schedule_style", GENERATION_FIRST)
    sections = [RoleSection(document, sources, role) for role in _ROLES]
    sources.policies = {section.role: section.policy() for section in sections}
    if tokenizers := [name for section in sections if (name := section.tokenizer())]:
        sources.defaults["tokenizer"] = tokenizers[0]


def read_cluster(document: Document, sources: ConfigSources) -> None:
    """The `disagg_cluster` section."""
    store = document.take("disagg_cluster.cluster_uri", _cluster_store)
    if store is None:
        raise document.error("disagg_cluster.cluster_uri", "it is missing")
    if isinstance(store, EtcdSettings):
        use_etcd(document, sources, store, "disagg_cluster.")
    elif "etcd" not in sources.given:
        # The host cannot tell: workers may know the proxy by any name.
        own = host_and_port(store)[1] in (sources.defaults["port"], sources.value("port"))
        if sources.given.get("serve_cluster_storage", own):
            sources.defaults["serve_cluster_storage"] = True
        else:
            sources.defaults["store"] = store
    sources.defaults["cluster_name"] = document.take("disagg_cluster.cluster_name", str) or ""
    counts = (
        document.take(f"disagg_cluster.minimal_instances.{role}_servers", click.IntRange(min=0))
        for role in _ROLES
    )
    sources.minimal_instances = MinimalInstances(*(max(count or 0, 1) for count in counts))


def read_urls(document: Document, sources: ConfigSources) -> None:
    prefill, decode = (RoleSection(document, sources, role).urls() for role in _ROLES)
    if not sources.given.keys() & {"etcd", "store"}:
        _require_both(document, prefill, decode)
    sources.workers = [_listed(url, prefill, decode) for url in dict.fromkeys(prefill + decode)]
    sources.defaults["engine"] = Engine.TRTLLM


def _listed(url: str, prefill: list[str], decode: list[str]) -> StaticWorker:
    """A URL in both lists takes either leg. If all are, nothing is gained by a hand-off."""
    if set(prefill) == set(decode):
        return StaticWorker(url, Role.AGGREGATED)
    if url in prefill:
        return StaticWorker(url, Role.PREFILL, also_decodes=url in decode)
    return StaticWorker(url, Role.DECODE)


def _require_both(document: Document, prefill: list[str], decode: list[str]) -> None:
    if decode and not prefill:
        raise document.error("context_servers.urls", f"none is listed, and {GENERATION_ONLY}")
    if not decode:
        problem = "none is listed, and no `disagg_cluster`, -m or --etcd says where to find workers"
        raise document.error("generation_servers.urls", problem)


def _cluster_store(uri: str) -> EtcdSettings | str:
    """etcd's members, or the URL of an HTTP store."""
    is_etcd = uri.strip().lower().startswith("etcd://") or "," in uri
    if is_etcd or ("://" not in uri and uri.strip().endswith(":2379")):
        return EtcdSettings.parse(uri)
    return base_url(uri)


@dataclass(frozen=True)
class RoleSection:
    """The `context_servers` or `generation_servers` section."""

    document: Document
    sources: ConfigSources
    role: Role

    @property
    def name(self) -> str:
        return f"{self.role}_servers"

    def policy(self) -> dict[str, Any]:
        found = {
            setting: self._first(keys, self.sources.converter(setting))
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
            return PolicyName(self.sources.converter("router")(text))
        self.sources.notes.append(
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


def read_metadata(document: Document, sources: ConfigSources) -> None:
    if document.take("server_type", click.Choice(["etcd"], case_sensitive=False)) is None:
        raise document.error("server_type", "it is missing; write `server_type: etcd`")
    scheme, host, port = take_host(document)
    if port == 0:
        raise document.error("port", "etcd cannot be on port 0")
    use_etcd(document, sources, EtcdSettings.parse(f"{scheme}://{authority(host, port)}"))
    sources.take(document, METADATA_FLAGS)


def use_etcd(
    document: Document, sources: ConfigSources, etcd: EtcdSettings, section: str = ""
) -> None:
    if "store" in sources.given:
        return
    sources.defaults["etcd"] = ",".join(etcd.urls)
    sources.take(document, CREDENTIALS, section)
    for pair in _PAIRS:
        present = [key for key in pair if sources.value(CREDENTIALS[key])]
        if len(present) == 1 and document.has(section + present[0]):
            raise document.error(section + present[0], f"`{pair[0]}` and `{pair[1]}` go together")


def take_host(document: Document) -> tuple[str, str, int | None]:
    """The scheme, host and port. The hostname may be written as a URL, with or without a port."""
    url = document.take("hostname", _url) or "http://localhost"
    port = document.take("port", click.IntRange(0, 65535))
    host, url_port = host_and_port(url)
    if url.endswith(f":{url_port}"):
        if port not in (None, url_port):
            raise document.error("port", f"{port} is not the port in `hostname`, {url_port}")
        port = url_port
    return url.partition(":")[0], host, port


def _url(text: str) -> str:
    text = re.sub(r"(?i)^etcd://", "", text.strip())
    is_bare_ipv6 = text.count(":") > 1 and not re.search(r"[/\[]", text)
    return base_url(authority(text, None) if is_bare_ipv6 else text)
