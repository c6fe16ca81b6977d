"""The values in the store: ours, and those that stock TensorRT-LLM workers write."""

import logging
import re
import socket
from bisect import bisect_left
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from controlplane.net.urls import authority, base_url, host_and_port
from controlplane.store import keys
from controlplane.workers import Replica, Role, Source, State, Worker

T = TypeVar("T")

log = logging.getLogger(__name__)

# Rises only for a change that older readers would misread. New fields need none.
SCHEMA = 1

LEAVE_NOTICE = msgspec.json.encode({"schema": SCHEMA})  # Only its key carries meaning.

MAX_RECORD_BYTES = 64 * 1024  # A record is about 500 bytes, and every replica holds them all.
NOTICE_BYTES = 2048  # An eviction notice quotes a whole record, and adds its key and a reason.
MAX_DP_RANKS = 1024  # The proxy keeps state for each rank.

_ID = re.compile(r"[!-~]{1,256}")  # Ids go into logs and terminals. Host names fit.
_STOCK_ID = re.compile(r"(?P<hostname>.+)-\d+-\d+")
_CLUSTER_ROLES = {0: Role.PREFILL, 1: Role.DECODE}


class Malformed(ValueError):
    """A value that this version cannot use."""


class Leader(msgspec.Struct, frozen=True, kw_only=True):
    """The monitor that leads."""

    id: str
    url: str


class MonitorTrouble(msgspec.Struct, frozen=True, kw_only=True):
    """What a monitor that cannot reach some workers says of itself."""

    url: str
    trouble: str  # A clause, such as "it reaches no worker".
    workers: list[str]  # The ids of a few of them.


class Eviction(msgspec.Struct, frozen=True, kw_only=True):
    """Why a worker was thrown out, and what it takes to put it back."""

    key: str
    record: str  # The key's value, untouched.
    lease: int = 0  # The key's.
    reason: str
    time: float  # Seconds since 1970.


class StateRecord(msgspec.Struct, frozen=True):
    """The drain state of a worker that has no agent to put it in its record."""

    state: State
    drain_within: float | None = None  # As in a worker's record.


class ParkingRecord(msgspec.Struct, frozen=True):
    """An operator's last order for an address, kept for the next agent there."""

    state: State
    time: float  # Seconds since 1970, at which it was last known to be of use.


class Starting(msgspec.Struct, frozen=True, kw_only=True):
    """A worker whose agent is waiting for the engine. What the agent cannot know yet is empty."""

    model: str = ""
    role: str = ""  # As `Worker.role_name` gives it.


class Autoscaler(msgspec.Struct, frozen=True, kw_only=True):
    """The one that acts on the workers of a model and role."""

    id: str
    host: str
    model: str
    role: str  # As `Worker.role_name` gives it.
    starting: int = 0  # Workers that it has ordered, and that do not serve yet.
    startup_seconds: list[float] = []  # From the order until it served, for its latest few.


class Epoch(msgspec.Struct, frozen=True):
    """When a monitor first found the store empty."""

    time: float


def encode(value: msgspec.Struct) -> bytes:
    return msgspec.json.encode({"schema": SCHEMA} | msgspec.to_builtins(value))


def decode(value: bytes, kind: type[T]) -> T:
    return _convert(_fields(value), kind)


def encode_worker(worker: Worker) -> bytes:
    """A superset of a stock record, so that stock proxies can read it too."""
    fields = msgspec.to_builtins(worker)
    del fields["id"], fields["role"]
    return msgspec.json.encode({"schema": SCHEMA, "server_role": worker.role.upper()} | fields)


def fitted(worker: Worker) -> Worker:
    """The worker, less what its record has no room for. Readers would skip a longer record."""
    if _fits(worker):
        return worker
    lacking = f"The record of {worker.id} may have {MAX_RECORD_BYTES} bytes, so it lacks"
    if worker.chat_template or worker.template_defaults:  # The engine can tokenize for proxies.
        log.warning("%s the chat template and its default arguments", lacking)
        return fitted(replace(worker, chat_template=None, template_defaults={}))
    names = len(worker.aliases) + len(worker.adapters)
    omitted = bisect_left(range(names), True, key=lambda count: _fits(_omit(worker, count)))
    log.error("%s the last %d of %d names, which get no requests", lacking, omitted, names)
    return _omit(worker, omitted)


def _omit(worker: Worker, count: int) -> Worker:
    kept = len(worker.aliases) + len(worker.adapters) - count
    aliases = worker.aliases[:kept]
    adapters = worker.adapters[: kept - len(aliases)]
    return replace(worker, aliases=aliases, adapters=adapters, omitted_names=count)


def _fits(worker: Worker) -> bool:
    quoted = msgspec.json.encode(encode_worker(worker).decode())
    return len(quoted) + NOTICE_BYTES <= MAX_RECORD_BYTES


def decode_worker(key: str, value: bytes) -> Worker:
    fields = _fields(value)
    if not key.startswith(keys.WORKERS):
        fields = _from_cluster(fields)
    elif "schema" in fields:
        fields = _from_ours(fields)
    else:
        fields = _from_stock(worker_id(key), fields)
    return _checked(_convert(fields | {"id": worker_id(key)}, Worker))


def worker_id(key: str) -> str:
    if key.startswith(keys.WORKERS):
        return key.removeprefix(keys.WORKERS)
    return key.rpartition("/")[2]


def decode_replica(key: str, value: bytes) -> Replica:
    fields = _fields(value)
    checked = {"id": key.removeprefix(keys.REPLICAS), "admin_url": _url(fields.get("admin_url"))}
    return _convert(fields | checked, Replica)


def _fields(value: bytes) -> dict[str, Any]:
    if len(value) > MAX_RECORD_BYTES:
        raise Malformed(f"it is longer than {MAX_RECORD_BYTES} bytes")
    try:
        fields = msgspec.json.decode(value, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Malformed(f"it is not a JSON object: {error}") from None
    if fields.get("schema", SCHEMA) != SCHEMA:
        raise Malformed(f"its schema is {fields['schema']!r:.20}, and this version reads {SCHEMA}")
    return fields


def _convert(fields: dict[str, Any], kind: type[T]) -> T:
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise Malformed(str(error)) from None


def _from_ours(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {"role": _role(fields.get("server_role")), "url": _url(fields.get("url"))}


def _from_stock(stock_id: str, fields: dict[str, Any]) -> dict[str, Any]:
    return {
        "url": _reachable(_url(fields.get("url")), stock_id),
        "role": _role(fields.get("server_type") or fields.get("server_role")),
        "model": fields.get("model") or "",
        "version": fields.get("version") or "",
        "source": Source.STOCK,
    }


def _from_cluster(fields: dict[str, Any]) -> dict[str, Any]:
    match fields:
        case {"host": str(host), "port": int(port), "role": int(role)} if role in _CLUSTER_ROLES:
            url = _url(authority(host, port))
            return {"url": url, "role": _CLUSTER_ROLES[role], "source": Source.CLUSTER}
    raise Malformed("it needs a host, a port, and a role of 0 or 1")


def _role(name: object) -> Role:
    try:
        return Role.parse(str(name))
    except ValueError:
        raise Malformed(f"its role {name!r:.40} is not one that takes text requests") from None


def _url(url: object) -> str:
    if not isinstance(url, str):
        raise Malformed("it has no url")
    try:
        return base_url(url)
    except ValueError as error:
        raise Malformed(str(error)) from None


def _reachable(url: str, stock_id: str) -> str:
    """A stock worker advertises the address that it binds. If that is a wildcard, use its name."""
    host, port = host_and_port(url)
    loopback = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host)
    if loopback is None:
        return url
    named = _STOCK_ID.fullmatch(stock_id)
    if named and named["hostname"] != socket.gethostname():
        return _url(authority(named["hostname"], port))
    return _url(authority(loopback, port))


def _checked(worker: Worker) -> Worker:
    if not _ID.fullmatch(worker.id):
        raise Malformed("an id is 1 to 256 ASCII characters, without spaces or controls")
    if not 1 <= worker.dp_ranks <= MAX_DP_RANKS:
        raise Malformed(f"dp_ranks must be from 1 to {MAX_DP_RANKS}")
    return worker
