"""One cluster with a model for each thing that can be wrong, and one run of the doctor on it."""

import json
from contextlib import ExitStack
from types import SimpleNamespace

import msgspec
import pytest

from muster.doctor.report import Report, render
from tests.harness import Cluster, free_port, wait_until
from tests.muster.doctor.visits import Meddler, Visit
from tests.proxy.scripted import Scripted, Status

TIMEOUT = 8  # The hung worker takes all of it.
HOSTILE = "\x1b[2J\nok       answers"
ONE_WORD_A_TOKEN = {
    "version": "1.0",
    "pre_tokenizer": {"type": "Whitespace"},
    "model": {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"},
}


def lose_first_token(body):
    """Only a continuation has ids for a prompt."""
    return body | {"prompt": body["prompt"][1:]} if isinstance(body.get("prompt"), list) else body


def garble_after_first_token(answer):
    if "text" in (choice := answer["choices"][0]):
        first, *rest = choice["text"].split()
        choice["text"] = " ".join(["", first, *map(str.upper, rest)])


def report_half_the_hit(answer):
    answer["usage"]["prompt_tokens_details"]["cached_tokens"] //= 2


def report_no_hit(answer):
    answer["usage"]["prompt_tokens_details"] = None


def without_hand_off(body):
    return {name: value for name, value in body.items() if name != "kv_transfer_params"}


class Ward:
    """Registers workers, each under the model of its case, and remembers their URLs."""

    def __init__(self, cluster, stack):
        self.cluster, self.stack = cluster, stack
        self.urls: dict[str, list[str]] = {}

    def put(self, case, record):
        urls = self.urls.setdefault(case, [])
        self.cluster.etcd.put(f"trtllm/{case}-{len(urls)}", record | {"model": case})
        urls.append(record["url"])

    def add(self, case, worker, role=None, **record):
        self.put(case, worker.record | ({"server_role": role} if role else {}) | record)
        return worker

    def behind_meddler(self, case, worker, role=None, record=None, served="simulated", **hooks):
        """`served` is the name by which the worker is asked, whatever the case's model is."""
        alter = hooks.pop("on_request", lambda body: body)
        meddler = Meddler(worker.url, lambda body: alter(body | {"model": served}), **hooks)
        self.add(case, worker, role, url=self.stack.enter_context(meddler).url, **record or {})

    def scripted(self, case, script_for):
        url = self.stack.enter_context(Scripted(script_for)).url
        self.put(case, {"schema": 1, "server_role": "AGGREGATED", "engine": "openai", "url": url})


def add_trtllm_cases(ward):
    spare = ward.cluster.add_workers("aggregated", 17, register=False)
    ward.add("dead", spare[0], url=f"http://127.0.0.1:{free_port()}")
    ward.add("cuts", spare.pop(0)).inject(cut_after=3)
    ward.add("hung", spare.pop(0), "CONTEXT")
    ward.add("hung", spare.pop(0), "GENERATION").inject(stall_after=0)
    ward.add("locked", spare.pop(0)).inject(status=401)
    ward.add("lonely", spare.pop(0), "CONTEXT")
    ward.add("drained", spare.pop(0), "CONTEXT")
    ward.add("drained", spare.pop(0), "GENERATION", state="parked")
    ward.add("both-roles", spare.pop(0), "CONTEXT", also_decodes=True)
    ward.add("both-roles", spare.pop(0), "CONTEXT")
    roles = ("CONTEXT", "CONTEXT", "GENERATION", "GENERATION")
    prefill, _, decode, _ = (ward.add("link", spare.pop(0), role) for role in roles)
    decode.inject(transfer_fails_from=prefill.port)
    tokenizer = ward.cluster.logs / "tokenizer.json"
    tokenizer.write_text(json.dumps(ONE_WORD_A_TOKEN))
    ward.add("tokenizer", spare.pop(0), tokenizer=str(tokenizer))
    ward.add("no-tokenizer", spare.pop(0), tokenizer="/dev/null")
    ward.add("feed", spare.pop(0), feed_url=f"http://127.0.0.1:{free_port()}/feeds/cache")
    evicted = spare.pop(0)
    notice = {"key": evicted.key, "record": json.dumps(evicted.record), "reason": "it hung"}
    ward.cluster.etcd.put(f"muster/evicted/{evicted.id}", notice | {"time": 1.0})
    ward.urls["evicted"] = [evicted.url]


def add_vllm_cases(ward):
    cluster, flags = ward.cluster, ["--lora", "tuned", "--block-size", 512]
    sound, deaf, other = cluster.add_workers(
        "aggregated", 3, engine="vllm", flags=flags, register=False
    )
    cluster.add_agents(sound)
    cluster.add_agents(deaf, flags=["--kv-events-endpoint", f"tcp://127.0.0.1:{free_port()}"])
    ward.urls |= {"deaf": [deaf.url], "large-blocks": [sound.url]}
    feed = {"feed_url": f"{sound.agent.url}/feeds/cache"}
    ward.behind_meddler("hits", sound, record=feed, on_answer=report_half_the_hit)
    ward.behind_meddler("no-report", other, on_answer=report_no_hit)
    ward.behind_meddler("resume", other, on_request=lose_first_token)
    for served in ("simulated", "simulated", "tuned"):
        ward.behind_meddler("weights", other, served=served)
    ward.behind_meddler("recomputes", sound, "CONTEXT")
    ward.behind_meddler("recomputes", other, "GENERATION", on_request=without_hand_off)


def add_sglang_cases(ward):
    prefills, decodes = ward.cluster.add_pools(
        context=3, generation=3, engine="sglang", register=False
    )
    for worker in (*prefills[:2], *decodes[:2]):
        ward.add("one-end", worker)
    decodes[1].inject(status=500)
    ward.add("garbled", prefills[2])
    ward.behind_meddler("garbled", decodes[2], on_answer=garble_after_first_token)


def add_other_cases(ward):
    template = ward.cluster.logs / "template.jinja"
    template.write_text("Speak as a sailor. {% for m in messages %}{{ m.content }}{% endfor %}")
    flags = ["--chat-template", template]
    worker = ward.cluster.add_worker("aggregated", engine="sglang", flags=flags, register=False)
    ward.add("template", worker)
    flags = ["--dp-size", 2, "--served-model-name", "ranks"]
    worker = ward.cluster.add_worker("aggregated", flags=flags, register=False)
    ward.cluster.add_agents(worker)
    ward.urls["ranks"] = [worker.url]
    ward.scripted("hostile", lambda _: [Status(500), json.dumps({"error": HOSTILE})])
    ward.scripted("embeds", lambda body: ['{"data": []}'] if "input" in body else [Status(400), ""])


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("broken")) as cluster, ExitStack() as stack:
        ward = Ward(cluster, stack)
        for add_cases in (add_trtllm_cases, add_vllm_cases, add_sglang_cases, add_other_cases):
            add_cases(ward)
        proxy = cluster.add_proxy()
        wait_until(
            lambda: all(
                model["tokenizer"] or model["tokenizer_error"]
                for name, model in proxy.state()["routing"]["models"].items()
                if name not in ("hostile", "embeds")
            )
        )
        return SimpleNamespace(visit=Visit(cluster, "--timeout", TIMEOUT), urls=ward.urls)


def faults(found, case) -> list[dict[str, dict]]:
    return [found.visit.having("fault", url) for url in found.urls[case]]


def test_a_fault_is_an_exit_status_of_one(found):
    assert (found.visit.status, found.visit.report["ok"]) == (1, False)


@pytest.mark.parametrize(
    ("case", "check", "detail", "fix"),
    [
        ("dead", "answers", "refuses connections", "restart"),
        ("evicted", "answers", "it hung", "restart"),
        ("cuts", "answers", "It ", "log"),
        ("locked", "answers", "401", "--worker-api-key"),
        ("lonely", "hand_off", "partner", "same model"),
        ("tokenizer", "token_counts", "in a prompt", "--tokenizer"),
        ("template", "token_counts", "in a chat", "--chat-template"),
        ("deaf", "kv_events", "No usable event", "--kv-events-config"),
        ("feed", "kv_events", "cannot be read", "--cluster-secret"),
        ("hits", "predicted_hits", "predicted", "--no-kv-events"),
        ("resume", "resume", "another answer", "--no-resume-streams"),
    ],
)
def test_a_broken_worker_has_just_its_own_fault(found, case, check, detail, fix):
    [faulty] = faults(found, case)
    assert set(faulty) == {check}
    assert detail in faulty[check]["detail"]
    assert fix in faulty[check]["fix"]


@pytest.mark.parametrize(
    ("case", "check", "fix"),
    [
        ("no-report", "predicted_hits", "--enable-prompt-tokens-details"),
        ("no-tokenizer", "token_counts", "--tokenizer"),
    ],
)
def test_what_only_limits_routing_is_advice(found, case, check, fix):
    assert faults(found, case) == [{}]
    assert fix in found.visit.having("advice", found.urls[case][0])[check]["fix"]


def test_a_hung_worker_is_a_finding_and_its_partner_is_not_blamed(found):
    prefill, decode = found.urls["hung"]
    assert [set(each) for each in faults(found, "hung")] == [set(), {"answers"}]
    assert f"{TIMEOUT} s" in found.visit.checks[decode]["answers"]["detail"]
    assert not found.visit.having("ok", decode)
    assert {"hand_off", "resume"} <= set(found.visit.having("skipped", prefill))


def test_a_model_whose_last_decode_worker_is_parked_has_a_fault(found):
    assert [set(each) for each in faults(found, "drained")] == [{"hand_off"}, set()]


def test_a_worker_in_both_roles_is_a_partner(found):
    assert all("hand_off" in found.visit.having("ok", url) for url in found.urls["both-roles"])


def test_a_worker_that_picks_its_own_rank_is_asked_until_it_hits(found):
    assert "predicted_hits" in found.visit.having("ok", found.urls["ranks"][0])


def test_other_partners_tell_which_end_of_a_pair_fails(found):
    *sound, broken = faults(found, "one-end")
    assert sound == [{}, {}, {}]
    assert "--disaggregation-bootstrap-port" in broken["hand_off"]["fix"]
    assert all("hand_off" in found.visit.having("ok", url) for url in found.urls["one-end"][:3])


def test_a_link_that_fails_is_reported_at_both_ends(found):
    prefill, _, decode, _ = found.urls["link"]
    at_prefill, other_prefill, at_decode, other_decode = faults(found, "link")
    assert other_prefill == other_decode == {}
    assert decode in at_prefill["hand_off"]["detail"]
    assert prefill in at_decode["hand_off"]["detail"]
    assert "cache_transceiver_config" in at_decode["hand_off"]["fix"]


def test_a_decode_worker_that_computes_the_prompt_again_is_found(found):
    _, decode = faults(found, "recomputes")
    assert "--kv-transfer-config" in decode["hand_off"]["fix"]


def test_the_worker_with_other_weights_is_outvoted(found):
    *sound, tuned = faults(found, "weights")
    assert sound == [{}, {}]
    assert "--revision" in tuned["greedy_text"]["fix"]


def test_a_lone_dual_pair_is_compared_with_its_prefill_worker(found):
    for faulty in faults(found, "garbled"):
        assert "No other partner tells" in faulty["greedy_text"]["detail"]


def test_prompts_grow_until_they_fill_large_blocks(found):
    passed = found.visit.having("ok", found.urls["large-blocks"][0])
    assert "blocks of 512 tokens" in passed["kv_events"]["detail"]
    assert "predicted_hits" in passed


def test_a_worker_for_embeddings_is_sound(found):
    [url] = found.urls["embeds"]
    assert (faults(found, "embeds"), set(found.visit.having("ok", url))) == ([{}], {"answers"})


def test_a_workers_words_stay_text_in_the_terminal(found):
    [faulty] = faults(found, "hostile")
    assert HOSTILE in faulty["answers"]["detail"]
    text = render(msgspec.convert(found.visit.report, Report))
    assert r"\x1b[2J\nok" in text
    assert "\x1b[2J" not in text
    assert found.urls["hostile"][0] in text.splitlines()[-1]
