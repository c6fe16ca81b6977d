"""The bridge's pickles against the standard library's, with the devengine's classes."""

import ctypes
import os
import pickle
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from devengine.contracts.lightllm.classes import FinishStatus, ObjType, classes_of
from worker_agent.lightllm import messages, pickling, unpickling
from worker_agent.lightllm.handshake import PROTOCOLS
from worker_agent.lightllm.messages import DecodeNode, Metadata, PromptIds, Rejection, Token
from worker_agent.lightllm.sampling import Sampling, SamplingFields
from worker_agent.lightllm.unpickling import RefusedPickle

quickly = settings(derandomize=True, max_examples=200, deadline=None, database=None)

NODE = DecodeNode(2**127 + 5, 0, "agent", b"\x00\xff" * 200, 16, b"pages", 64, 32)
DATA = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**130), 2**130) | st.floats(allow_nan=False)
    | st.text() | st.binary() | st.lists(st.integers(0, 2**31 - 1)),
    lambda inner: st.lists(inner).map(tuple) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)  # fmt: skip


@pytest.fixture(params=PROTOCOLS)
def release(request, monkeypatch):
    for name, module in classes_of(request.param).modules().items():
        monkeypatch.setitem(sys.modules, name, module)
    return request.param


@pytest.mark.parametrize(
    ("name", "size", "offset"), [("nixl", 28416, 20132), ("1.2", 28420, 20176)]
)
def test_the_devengine_has_each_release_s_layout(name, size, offset):
    struct = classes_of(name).sampling_params
    assert (ctypes.sizeof(struct), struct.group_request_id.offset) == (size, offset)


def test_one_request_fills_either_layout(release):
    fields = SamplingFields(
        temperature=0.5, top_k=7, seed=2**62, stop=["。", "'\n."], stop_token_ids=[9], min_tokens=3,
    )  # fmt: skip
    frame = messages.request(2**62, "Hi 🙂", fields.sampling().with_scalars(max_new_tokens=20))

    tag, (prompt, struct, media) = pickle.loads(frame)
    assert (tag, prompt, media.images, vars(struct)) == (ObjType.REQ, "Hi 🙂", [], {})
    assert struct.as_parameters().items() >= {
        "group_request_id": 2**62, "seed": 2**62, "n": 1, "min_new_tokens": 3, "max_new_tokens": 20,
        "do_sample": True, "temperature": 0.5, "top_p": 1.0, "top_k": 7,
        "stop_sequences": ["。", "'\n.", [9]],
    }.items()  # fmt: skip


def test_a_field_that_the_worker_lacks_fails_aloud(release):
    with pytest.raises(AttributeError, match="renamed"):
        pickle.loads(messages.request(8, [1], Sampling({"renamed": 1})))


def test_a_decode_node_crosses_from_status_to_prefill(release):
    classes = classes_of(release)
    original = classes.decode_node(*(getattr(NODE, name) for name in NODE.__struct_fields__))
    group, node = messages.read_status(pickle.dumps(classes.status(65, 0, pickle.dumps(original))))
    assert (group, node) == (64, NODE)
    relayed = pickle.loads(messages.decode_node(group, node, PROTOCOLS[release]))
    assert relayed == (ObjType.PD_REQ_DECODE_NODE_INFO, 64, original)


def test_reports_are_read_as_plain_data(release):
    metadata = {"id": 5, "logprob": -0.5, "logprobs": {5: {"rank": 1}}, "input_usage": {}}
    tokens = [(8, "é", metadata, FinishStatus(0)), (16, "", metadata, FinishStatus(4))]
    reports = {
        pickle.dumps((ObjType.TOKEN_PACKS, tokens, {"total_token_usage_rate": 0.1})): [
            Token(8, "é", Metadata(5, -0.5), 0),
            Token(16, "", Metadata(5, -0.5), 4),
        ],
        pickle.dumps((ObjType.PD_UPLOAD_PREFILL_PROMPT_IDS, 8, list(range(70_000)))): PromptIds(
            8, list(range(70_000))
        ),
        pickle.dumps((ObjType.HEARTBEAT,)): None,
        pickle.dumps((8, 24, "no room")): Rejection(24, busy=True),
    }
    assert [messages.read_report(frame) for frame in reports] == list(reports.values())


class Calls:
    def __init__(self, function, *arguments):
        self._call = function, arguments

    def __reduce__(self):
        return self._call


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_any_other_global_is_refused_and_nothing_runs(release, tmp_path, protocol):
    proof = tmp_path / "ran"
    for call in (Calls(os.mkdir, str(proof)), Calls(eval, f"open({str(proof)!r}, 'w')")):
        payload = pickle.dumps(call, protocol)
        for read, frame in (
            (messages.read_report, payload),
            (messages.read_report, pickle.dumps((ObjType.TOKEN_PACKS, [call], {}), protocol)),
            (messages.read_status, pickle.dumps(classes_of(release).status(8, 0, payload))),
        ):
            with pytest.raises(RefusedPickle, match="not allowed"):
                read(frame)
    assert not proof.exists()
    pickle.loads(payload).close()
    assert proof.exists(), "the payload would not have shown anything"


@pytest.mark.parametrize(
    ("frame", "reason"),
    [
        pytest.param(b"\x80\x04Nr\xff\xff\xff\x7f.", "LONG_BINPUT is not allowed", id="huge memo"),
        pytest.param(b"\x80\x04}" + b")" + b"\x85" * 100_000 + b"Ns.", "a key is", id="deep key"),
        pytest.param(b"\x80\x04B\xff\xff\xff\x7f.", "malformed", id="false length"),
        pytest.param(pickle.dumps(b"x" * unpickling.MAX_BYTES), "larger than", id="too large"),
        pytest.param(pickle.dumps((4, 8, ["x"])), "unknown shape", id="wrong type"),
        pytest.param(pickle.dumps("hello"), "not a tagged tuple", id="no tag"),
        pytest.param(b"", "malformed", id="empty"),
    ],
)
def test_a_frame_beyond_the_limits_is_refused(frame, reason):
    with pytest.raises(RefusedPickle, match=reason):
        messages.read_report(frame)


def test_a_frame_has_a_bounded_number_of_opcodes(monkeypatch):
    monkeypatch.setattr(unpickling, "MAX_OPCODES", 100)
    with pytest.raises(RefusedPickle, match="more than 100 opcodes"):
        messages.read_report(pickle.dumps((4, 8, list(range(100)))))


def test_only_a_four_byte_struct_is_read(release):
    struct = FinishStatus.__reduce__(FinishStatus())[0]
    with pytest.raises(RefusedPickle, match="not a FinishStatus"):
        messages.read_report(pickle.dumps(Calls(struct, FinishStatus, ({}, b"12345678"))))


@quickly
@given(DATA)
def test_plain_data_means_the_same_to_us_as_to_pickle(value):
    assert pickle.loads(pickling.dumps(value)) == value
    assert unpickling.load(pickle.dumps(value, 4), {}) == value


def test_a_damaged_frame_is_read_or_refused(release):
    frame = pickle.dumps((ObjType.TOKEN_PACKS, [(8, "a", {"id": 1}, FinishStatus(1))] * 2, {}))
    outcomes = set()

    @quickly
    @given(st.dictionaries(st.integers(0, len(frame) - 1), st.integers(0, 255), max_size=3))
    def read(damage):
        try:
            messages.read_report(bytes(damage.get(i, byte) for i, byte in enumerate(frame)))
            outcomes.add("read")
        except RefusedPickle:
            outcomes.add("refused")

    read()
    assert outcomes == {"read", "refused"}


def test_neither_agent_nor_proxy_imports_lightllm_and_the_proxy_has_no_codec():
    script = """
import sys, proxy.app.replica
assert not any(name.startswith("worker_agent") for name in sys.modules)
import worker_agent.lightllm.bridge
assert not {"lightllm", "torch", "transformers"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
