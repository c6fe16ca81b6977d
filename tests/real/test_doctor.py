"""`muster doctor` on a prefill and a decode instance of each real engine."""

from contextlib import ExitStack

import pytest

from tests.harness import wait_until
from tests.muster.doctor.visits import Visit
from tests.real.engines import MODEL, START_TIMEOUT, start_sglang, start_vllm

REQUEST_TIMEOUT = 120  # The first request compiles kernels, and the cores are few.
RUN_TIMEOUT = 600

# Its default pool for retracted requests needs 10 GB of memory to spare.
SMALL = ("--disaggregation-decode-retraction-backup", "cpu_tensor")

pytestmark = pytest.mark.timeout(START_TIMEOUT + RUN_TIMEOUT)


@pytest.mark.parametrize(
    ("start", "flags", "not_made_on_decode"),
    [(start_vllm, (), set()), (start_sglang, SMALL, {"kv_events", "predicted_hits"})],
    ids=["vllm", "sglang"],
)
def test_a_real_pair_passes_every_check(cluster, weights, start, flags, not_made_on_decode):
    with ExitStack() as stack:
        workers = [start(role, weights, cluster.logs, *flags) for role in ("context", "generation")]
        for worker in workers:
            stack.enter_context(worker.process)
        for worker in workers:
            worker.wait_healthy(START_TIMEOUT)
        cluster.add_agents(*workers, flags=("--tokenizer", weights))
        proxy = cluster.add_proxy()
        wait_until(lambda: proxy.state()["routing"]["models"][MODEL]["tokenizer"])
        visit = Visit(cluster, "--timeout", REQUEST_TIMEOUT, timeout=RUN_TIMEOUT)
    not_ok = [set(visit.checks[w.url]) - set(visit.having("ok", w.url)) for w in workers]
    assert (visit.status, not_ok) == (0, [set(), not_made_on_decode]), visit.report
