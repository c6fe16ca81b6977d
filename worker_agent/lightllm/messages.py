"""The pickles that a LightLLM worker and its master exchange in the paged flow."""

import secrets
from enum import IntEnum
from typing import Annotated, Any, TypeVar

import msgspec

from worker_agent.lightllm.handshake import PROTOCOLS, ProtocolVersion
from worker_agent.lightllm.pickling import SUBJECT, Code, dumps, instance, named, prepared
from worker_agent.lightllm.sampling import Sampling
from worker_agent.lightllm.unpickling import RefusedPickle, StandIns, load

T = TypeVar("T")

GROUP_SIZE = 8  # A token's id is its group's, plus the index of its choice.

_STRUCTS = "lightllm.server.pd_io_struct"
_NodeId = Annotated[int, msgspec.Meta(ge=0)]  # 128 bits.


class _Tag(IntEnum):
    ABORT = 1
    REQUEST = 2
    TOKENS = 3
    PROMPT_IDS = 4
    DECODE_NODE = 5
    ERROR = 7  # These two are later than 1.2, whose workers report no failure.
    BUSY = 8


class Finish(IntEnum):
    RUNNING = 0
    STOP = 1
    LENGTH = 2


class Metadata(msgspec.Struct, frozen=True, gc=False):
    id: int | None = None
    logprob: float | None = None
    prompt_cache_len: int = 0


class Token(msgspec.Struct, frozen=True, array_like=True, gc=False):
    sub_id: int
    text: str
    metadata: Metadata
    finish: int  # A `Finish`, or else a failure: 3 is an abort, and 4 a failed transfer.


class PromptIds(msgspec.Struct, frozen=True, array_like=True):
    group: int
    ids: list[int]


class Rejection(msgspec.Struct, frozen=True):
    group: int
    busy: bool


class DecodeNode(msgspec.Struct, frozen=True):
    """Where the decode worker wants a prompt's KV pages."""

    decode_node_id: _NodeId
    pd_master_node_id: _NodeId
    agent_name: str
    agent_metadata: bytes
    num_pages: int
    page_reg_desc: bytes | None
    request_id: int
    ready_kv_len: int

    def has_all_of(self, prompt_ids: list[int]) -> bool:
        """Whether it needs no transfer. A prompt's last token is always computed."""
        return self.ready_kv_len == len(prompt_ids) - 1


class _Status(msgspec.Struct):
    group_request_id: int
    pd_kv_trans_params: bytes = b""
    nixl_params: bytes = b""  # The same, under its older name.


def group_of(number: int) -> int:
    return number - number % GROUP_SIZE


def new_group() -> int:
    """For a request of the bridge's own. A worker must never see an id twice."""
    return (1 + secrets.randbits(59)) * GROUP_SIZE


# From the worker.


def read_report(frame: bytes) -> list[Token] | PromptIds | Rejection | None:
    """A frame of `/pd_register`. None for one that needs nothing of us, such as a heartbeat."""
    match load(frame, STAND_INS):
        case (_Tag.TOKENS, tokens, _):
            return _checked(tokens, list[Token])
        case (_Tag.PROMPT_IDS, *fields):
            return _checked(fields, PromptIds)
        case (_Tag.ERROR | _Tag.BUSY as tag, int(group), *_):
            return Rejection(group, busy=tag == _Tag.BUSY)
        case (int(), *_):
            return None
    raise RefusedPickle("it is not a tagged tuple")


def read_status(frame: bytes) -> tuple[int, DecodeNode]:
    """A frame of `/kv_move_status`: a group, and the room that has been made for its KV."""
    status = _checked(load(frame, STAND_INS), _Status)
    node = load(status.pd_kv_trans_params or status.nixl_params, STAND_INS)
    return group_of(status.group_request_id), _checked(node, DecodeNode)


def _checked(value: object, shape: type[T]) -> T:
    try:
        return msgspec.convert(value, shape, builtin_types=[bytes])
    except ValueError as error:
        raise RefusedPickle(f"it has an unknown shape: {error}") from None


def _enum_member(value: object) -> object:
    return value


def _record() -> dict[str, object]:
    return {}


def _finish_status(kind: object, state: Any) -> int:
    """`ctypes` pickles a struct as its bytes, and `FinishStatus` is one 32-bit integer."""
    _, raw = state
    if not (isinstance(raw, bytes) and len(raw) == 4):
        raise RefusedPickle("it holds a struct that is not a FinishStatus")
    return int.from_bytes(raw, "little", signed=True)


STAND_INS: StandIns = {
    (_STRUCTS, "ObjType"): _enum_member,
    ("lightllm.server.core.objs.req", "FinishStatus"): _record,
    ("_ctypes", "_unpickle"): _finish_status,
    **{(_STRUCTS, protocol.status_class): _record for protocol in PROTOCOLS.values()},
    **{(_STRUCTS, protocol.decode_node_class): _record for protocol in PROTOCOLS.values()},
}


# To the worker.


def request(group: int, prompt: str | list[int], sampling: Sampling) -> bytes:
    no_media = named("lightllm.server.multimodal_params", "MultimodalParams")()
    return _message(_Tag.REQUEST, (prompt, _sampling_params(group, sampling), no_media))


def decode_node(group: int, node: DecodeNode, protocol: ProtocolVersion) -> bytes:
    kind = named(_STRUCTS, protocol.decode_node_class)
    return _message(_Tag.DECODE_NODE, group, instance(kind, msgspec.structs.asdict(node)))


def abort(group: int) -> bytes:
    return _message(_Tag.ABORT, group)


def _message(tag: _Tag, *fields: object) -> bytes:
    return dumps((named(_STRUCTS, "ObjType")(tag), *fields))


def _sampling_params(group: int, sampling: Sampling) -> Code:
    """The struct's layout changes from month to month, so the worker fills it in, by name."""
    no_tokenizer = None
    stops = SUBJECT.get("stop_sequences")
    entries: list[tuple[list[int], str | None]] = [([], text) for text in sampling.stop]
    entries += [([token_id], None) for token_id in sampling.stop_ids]
    steps = [
        SUBJECT.get("init")(no_tokenizer),
        SUBJECT.set("group_request_id", group),
        *(SUBJECT.set(name, value) for name, value in sampling.scalars.items()),
        *(stops.get("groups")[i].get("initialize")(*entry) for i, entry in enumerate(entries)),
        stops.set("size", len(entries)),
    ]
    return prepared(named("lightllm.server.core.objs.sampling_params", "SamplingParams")(), steps)
