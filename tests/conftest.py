import contextlib
import gc
import shutil
import tempfile

import pytest

pytest.register_assert_rewrite("tests.harness")

from tests.harness import Cluster, Etcd, Process, process  # noqa: E402

LOG_TAIL = 6000  # Characters of each process's log in a failure report: a traceback or two.

# These take minutes, and one that started late would keep the run going alone.
LONGEST = tuple(
    f"tests/proxy/lifecycle/test_{name}.py" for name in ("turns", "judgement", "rescue")
)


def pytest_configure():
    process.clean_up_on_sigterm()


@pytest.fixture(scope="session", autouse=True)
def _own_temporary_files(tmp_path_factory):
    """Commands look for a `muster up` there, and must find neither a developer's nor a test's."""
    tmp_path_factory.getbasetemp()  # Logs stay outside it, to outlive the run.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("TMPDIR", folder)
        patch.setattr(tempfile, "tempdir", folder)
        yield


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.nodeid.startswith(LONGEST))


def pytest_collection_finish():
    gc.freeze()  # Spares every later collection the tests' modules and the SDKs' classes.
    process.start_by_forking()


@pytest.fixture
def etcd(tmp_path):
    with Etcd(tmp_path) as server:
        yield server


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as empty:
        yield empty


@pytest.fixture(scope="module")
def module_cluster(tmp_path_factory):
    """One cluster for all the tests of a module, which must leave it as they found it."""
    with Cluster(tmp_path_factory.mktemp("cluster")) as empty:
        yield empty


@pytest.fixture
def spawn(tmp_path):
    """Start a `Process` that ends with the test."""
    with contextlib.ExitStack() as stack:
        yield lambda command, **options: stack.enter_context(Process(command, tmp_path, **options))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        for child in process.unclosed:
            if log := child.log[-LOG_TAIL:]:
                report.sections.append((str(child.log_path), log))
    return report


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright  # Slow to import, and few tests need it.

    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    if (chromium := next(found, None)) is None:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)
