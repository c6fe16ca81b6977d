"""What replicas say of themselves on their admin ports, and how to ask them."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

import httpx
import msgspec

from controlplane.feeds.figures import Outcomes
from controlplane.net.causes import root_cause
from controlplane.workers import Replica

T = TypeVar("T")

STATE_PATH = "/state"
RESPONSE_TIMEOUT = 3.0  # One replica that hangs holds up a live page for this long.


class RankReport(msgspec.Struct, frozen=True):
    active_tokens: int
    backlog_tokens: int
    block_tokens: int
    cached_blocks: int
    routed_blocks: int


class WorkerReport(msgspec.Struct, frozen=True):
    requests: int
    breaker: str
    feed: str
    ranks: list[RankReport]
    last_fault: str | None = None  # A clause that completes "it ...".
    model: str = ""  # The proxy may have asked for it, if the record names none.


class TokenMismatch(msgspec.Struct, frozen=True):
    """The last prompt of which the proxy and the engine made different numbers of tokens."""

    worker_id: str
    is_chat: bool
    our_tokens: int
    engine_tokens: int


class ModelReport(msgspec.Struct, frozen=True):
    unready_reason: str | None
    tokenizer_error: str | None
    token_mismatch: TokenMismatch | None = None
    failures_in_a_row: int = 0
    last_failure: str | None = None  # A clause that completes "the ...".


class RoutingReport(msgspec.Struct, frozen=True):
    models: dict[str, ModelReport]
    workers: dict[str, WorkerReport]
    queued: int
    peers: list[str]
    avoided_pairs: list[tuple[str, str]]


class RecentReport(msgspec.Struct, frozen=True):
    """The requests that have ended at a replica in about the last minute."""

    seconds: float = 0.0
    models: dict[str, Outcomes] = {}
    targets: dict[str, tuple[float | None, float | None]] = {}  # Those models' TTFT and ITL.
    legs: dict[str, dict[str, int]] = {}  # By worker id, and then `prefill`, `decode` or `whole`.


class UsageReport(msgspec.Struct, frozen=True):
    """One tenant's use of one model, since the replica started."""

    tenant: str
    model: str
    requests: int
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    counts: Outcomes


class ReplicaReport(msgspec.Struct, frozen=True):
    """The part of a replica's state that operators are shown."""

    stale_seconds: float
    unready_reason: str | None
    requests: int
    routing: RoutingReport
    # Release 0.1.0 reports none of these.
    store_error: str | None = None
    troubles: list[str] = []  # Clauses.
    recent: RecentReport = RecentReport()
    usage: list[UsageReport] = []


@dataclass(frozen=True)
class Responses(Generic[T]):
    """Both by replica id. A failure is a clause, such as "it does not answer"."""

    given: dict[str, T]
    failures: dict[str, str]


async def ask_all(
    client: httpx.AsyncClient, replicas: Iterable[Replica], path: str, kind: type[T]
) -> Responses[T]:
    responses = Responses[T]({}, {})

    async def ask(replica: Replica) -> None:
        try:
            async with asyncio.timeout(RESPONSE_TIMEOUT):
                reply = await client.get(replica.admin_url + path)
            body = reply.raise_for_status().content
            responses.given[replica.id] = msgspec.json.decode(body, type=kind)
        except (TimeoutError, httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            responses.failures[replica.id] = _in_words(error)

    await asyncio.gather(*map(ask, replicas))
    return responses


def _in_words(error: Exception) -> str:
    match error:
        case httpx.HTTPStatusError(response=httpx.Response(status_code=401)):
            return "it wants the right cluster secret (--cluster-secret)"
        case httpx.HTTPStatusError():
            return f"its admin port answers {error.response.status_code}"
        case ValueError():
            return f"its answer cannot be read ({error})"
        case _:
            return f"its admin port does not answer ({root_cause(error)})"
