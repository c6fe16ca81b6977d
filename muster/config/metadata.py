"""TensorRT-LLM's metadata-server file, `-m`: where etcd is."""

import click

from controlplane.net.urls import authority
from controlplane.store import EtcdSettings
from muster.config.addresses import take_host
from muster.config.document import Document
from muster.config.layer import Layer

FLAGS = {"health_check_timeout": "probe_timeout", "record_auth_key": "record_auth_key"}

# A `disagg_cluster` section may have these too.
CREDENTIALS = {
    "user": "etcd_user",
    "password": "etcd_password",
    "ca_cert": "etcd_ca_cert",
    "cert_cert": "etcd_cert",
    "cert_key": "etcd_key",
}
_PAIRS = (("user", "password"), ("cert_cert", "cert_key"))


def read_metadata(document: Document, layer: Layer) -> None:
    if document.take("server_type", click.Choice(["etcd"], case_sensitive=False)) is None:
        raise document.error("server_type", "it is missing; write `server_type: etcd`")
    scheme, host, port = take_host(document)
    if port == 0:
        raise document.error("port", "etcd cannot be on port 0")
    use_etcd(document, layer, EtcdSettings.parse(f"{scheme}://{authority(host, port)}"))
    layer.take(document, FLAGS)


def use_etcd(document: Document, layer: Layer, etcd: EtcdSettings, section: str = "") -> None:
    if "store" in layer.given:
        return
    layer.defaults["etcd"] = ",".join(etcd.urls)
    layer.take(document, CREDENTIALS, section)
    for pair in _PAIRS:
        present = [key for key in pair if layer.value(CREDENTIALS[key])]
        if len(present) == 1 and document.has(section + present[0]):
            raise document.error(section + present[0], f"`{pair[0]}` and `{pair[1]}` go together")
