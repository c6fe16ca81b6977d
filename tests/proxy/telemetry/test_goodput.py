import json
import subprocess
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from controlplane.workers import Role, Worker
from proxy.budget import Budget
from proxy.protocol.errors import ApiError, NoRoom
from proxy.request import InferenceRequest
from proxy.routing.requests import Share, Tier
from proxy.routing.settings import Targets
from proxy.telemetry.goodput import Verdict, judge, judge_error
from proxy.telemetry.tally import Tally
from proxy.upstream.faults import Cause, WorkerFault
from tests.harness import muster, wait_until
from tests.harness.scrapes import Scrape

BOTH, TTFT, ITL = Targets(2, 0.1), Targets(ttft=2), Targets(itl=0.1)
PREFILL = Worker(id="p", url="http://p", role=Role.PREFILL)
HANDED_OFF = {"prefill_worker": PREFILL, "prefilled": 101}


def ended(stream=False, **timeline):
    """A sequence that arrived at 100 s."""
    sequence = InferenceRequest(b"", None, stream, None, arrived=100).sequence(b"/", {})
    sequence.timeline = replace(sequence.timeline, **{"placed": 100, "status": 200} | timeline)
    return sequence


@pytest.mark.parametrize(
    ("targets", "timeline", "expected"),
    [
        (BOTH, {"first_token": 101, "ended": 102, "output_events": 21}, ("good", True, True)),
        (BOTH, {"first_token": 103, "ended": 104, "output_events": 21}, ("late", False, True)),
        (BOTH, {"first_token": 101, "ended": 102, "output_events": 5}, ("late", True, False)),
        (TTFT, {"first_token": 101, "ended": 999, "output_events": 5}, ("good", True, None)),
        (BOTH, {"first_token": 101, "ended": 102, "output_events": 1}, ("good", True, None)),
        (
            BOTH,
            {"first_token": 101, "ended": 102, "output_events": 5, "output_tokens": 21},
            ("good", True, True),
        ),
        (BOTH, HANDED_OFF | {"ended": 102, "output_tokens": 21}, ("good", True, True)),
        (BOTH, HANDED_OFF | {"ended": 102, "output_tokens": 5}, ("late", True, False)),
        (BOTH, HANDED_OFF | {"ended": 102}, ("unmeasured", True, None)),
        (BOTH, {"ended": 103.9, "output_tokens": 21}, ("good", None, None)),
        (BOTH, {"ended": 104.1, "output_tokens": 21}, ("late", None, None)),
        (BOTH, {"ended": 104.1}, ("unmeasured", None, None)),
        (TTFT, {"ended": 101, "output_tokens": 21}, ("good", None, None)),
        (TTFT, {"ended": 103, "output_tokens": 21}, ("unmeasured", None, None)),
        (TTFT, {"ended": 103, "output_tokens": 1}, ("late", None, None)),
        (ITL, {"ended": 103, "output_tokens": 21}, ("unmeasured", None, None)),
        (Targets(), {"ended": 999}, ("good", None, None)),
    ],
)
def test_an_answer_is_judged_by_what_was_seen_of_it(targets, timeline, expected):
    assert judge(ended(**timeline), targets) == Verdict(*expected)


@pytest.mark.parametrize(
    ("targets", "timeline", "is_late"),
    [
        (BOTH, {"stream": True, "ended": 103}, True),
        (BOTH, {"stream": True, "first_token": 103, "ended": 104}, True),
        (BOTH, {"stream": True, "first_token": 101, "ended": 999}, False),
        (BOTH, {"stream": True, "ended": 101}, False),
        (BOTH, {"ended": 999}, False),
        (ITL, {"stream": True, "ended": 999}, False),
    ],
)
def test_a_client_that_leaves_does_not_hide_an_overdue_first_token(targets, timeline, is_late):
    expected = Verdict("late", ttft=False) if is_late else None
    assert judge(ended(status=499, **timeline), targets) == expected


def test_batch_work_has_no_targets():
    sequence = ended(first_token=500, ended=999, output_events=5)
    sequence.routing.share = Share(tier=Tier.FLEX)
    assert judge(sequence, BOTH) == Verdict("good")


def test_only_the_clusters_own_errors_count():
    assert [judge(ended(status=status), BOTH) for status in (400, 404, 413, 499)] == [None] * 4
    assert judge(ended(status=504), BOTH) == Verdict("failed")
    assert judge(ended(status=503, first_token=101), BOTH) == Verdict("failed")
    assert judge(ended(status=429, error_code="decode_overloaded"), BOTH) == Verdict(
        "refused", cause="decode_overloaded"
    )


def test_each_of_a_proxys_limits_is_a_cause_and_no_code_adds_one():
    budget = Budget()
    errors = budget.refusal(), budget.descriptors.refusal(), NoRoom("1 requests")
    assert [judge_error(error).cause for error in errors] == ["memory", "open_files", "concurrency"]
    assert judge_error(ApiError(429, "", code="made up")).cause == "other"
    assert judge_error(budget.refusal(final=True)) is None


@settings(derandomize=True, max_examples=100)
@given(st.lists(st.tuples(st.integers(0, 90), st.sampled_from("ab"))))
def test_a_tally_has_everything_and_exactly_the_time_that_it_claims(steps):
    tally, now, added = Tally(0), 0, []
    for pause, key in steps:
        tally.add(key, now := now + pause)
        added.append((now, key))
        counts, seconds = tally.recent(now)
        assert min(now, 50) <= seconds <= min(now, 60)
        assert counts == Counter(key for time, key in added if time >= now - seconds)
    assert tally.total() == Counter(key for _, key in added)


def test_metrics_status_and_figures_agree_on_outcomes_and_on_each_workers_use(cluster):
    prefill, decode = cluster.add_pair("vllm")
    proxy = cluster.add_proxy("--ttft-target", 30, "--itl-target", 30, "--max-retries", 0)
    proxy.complete(stream=True).raise_for_status()
    proxy.complete().raise_for_status()
    prefill.inject(status=400, times=1)
    assert proxy.complete().status_code == 400
    decode.inject(status=429)
    assert proxy.complete().status_code == 429

    scrape = Scrape(proxy.admin)
    assert scrape.total("muster_proxy_outcomes_total") == 3
    assert scrape.total("muster_proxy_outcomes_total", outcome="good") == 2
    assert scrape.total("muster_proxy_target_met_total", target="itl") == 2
    assert scrape.total("muster_proxy_refusals_total", cause="workers_busy") == 1
    assert scrape.total("muster_proxy_wasted_prefills_total") == 1
    assert scrape.total("muster_proxy_target_seconds", target="ttft") == 30
    assert scrape.total("muster_proxy_worker_legs_total", worker=prefill.id, leg="prefill") == 4
    assert proxy.admin.get("/figures").json()["goodput"]["outcomes"] == {"good": 2, "refused": 1}

    def status(*flags):
        command = muster("status", "--etcd", cluster.etcd.url, *flags)
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout

    overview = json.loads(status("--json"))
    [row] = overview["goodput"]
    assert row["good_share"] == pytest.approx(2 / 3)
    assert list(row["refusals_per_second"]) == ["workers_busy"]
    assert [w["recent_legs"] for w in overview["workers"]] == [{"prefill": 4}, {"decode": 3}]
    text = status()
    assert all(part in text for part in ("66.7%", "100.0% within 30 s", "100% decode"))

    cluster.etcd.delete(decode.key)
    wait_until(lambda: list(proxy.state()["recent"]["legs"]) == [prefill.id])


def test_a_fault_counts_for_the_leg_that_failed_and_a_preemption_is_none():
    one, other = (Worker(id=n, url="http://a", role=Role.AGGREGATED, any_role=True) for n in "ab")
    timeline = ended(prefill_worker=one, decode_worker=other).timeline
    for worker, cause in ((one, Cause.CUT), (other, Cause.CUT), (other, Cause.PREEMPTED)):
        timeline.note_fault(WorkerFault(worker, cause, "failed"))
    assert [fault.role for fault in timeline.workers_faults] == [Role.PREFILL, Role.DECODE]
    assert timeline.preemptions == 1
