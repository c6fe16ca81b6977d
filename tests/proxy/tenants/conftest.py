import pytest

from tests.harness import Cluster
from tests.proxy.tenants.teams import Teams


@pytest.fixture(scope="package")
def teams(tmp_path_factory):
    """Each model has one worker, and is named for its engine."""
    with Cluster(tmp_path_factory.mktemp("teams")) as cluster:
        teams = Teams(cluster)
        teams.workers = {
            engine: cluster.add_worker("aggregated", engine=engine, model=engine)
            for engine in ("vllm", "sglang", "trtllm", "openai")
        }
        yield teams
        for proxy in teams.proxies:
            assert "Traceback" not in proxy.process.log
