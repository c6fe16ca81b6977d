import os

import pytest

from controlplane.store import EtcdSettings
from tests.harness import free_port


@pytest.fixture
def usual_port(monkeypatch):
    """Stands in for etcd's usual port, at which the developer may have a cluster of their own."""
    for name in [name for name in os.environ if name.startswith("MUSTER_")]:
        monkeypatch.delenv(name)
    port = free_port()
    monkeypatch.setattr(EtcdSettings, "LOCAL", f"http://127.0.0.1:{port}")
    return port
