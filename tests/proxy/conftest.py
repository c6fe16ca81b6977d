from contextlib import ExitStack

import pytest

from devengine import SIMULATED_TOKENIZER
from tests.harness import Cluster
from tests.proxy.scripted import Scripted
from tests.proxy.stage import Stage


@pytest.fixture(scope="package")
def shared_stage(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("stage")) as cluster:
        yield Stage(cluster)


@pytest.fixture
def stage(shared_stage):
    yield shared_stage
    shared_stage.strike()


@pytest.fixture
def proxy(stage):
    return stage.proxy


@pytest.fixture
def scripted(stage):
    """Puts a `Scripted` worker on the stage. Further arguments go into its record."""
    with ExitStack() as workers:

        def cast(script_for, *, pages=None, tokenizes=False, **record):
            worker = workers.enter_context(Scripted(script_for, pages=pages, tokenizes=tokenizes))
            workers.callback(worker.leave, stage.cluster)
            return worker.join(stage.cluster, **{"tokenizer": str(SIMULATED_TOKENIZER)} | record)

        yield cast


@pytest.fixture
def scripts(scripted):
    """The one worker on the stage answers each request by the next script in this list."""
    pending = []
    scripted(lambda _: pending.pop(0))
    yield pending
    assert pending == []
