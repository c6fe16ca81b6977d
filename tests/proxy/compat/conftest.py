import pytest

from tests.harness import Cluster
from tests.proxy.compat.launch import Launcher


@pytest.fixture
def launch(spawn, tmp_path):
    return Launcher(spawn, tmp_path)


@pytest.fixture(scope="module")
def pools(tmp_path_factory):
    """Two context and two generation workers of TensorRT-LLM, registered nowhere."""
    with Cluster(tmp_path_factory.mktemp("pools")) as cluster:
        yield cluster.add_pools(context=2, generation=2, register=False)
