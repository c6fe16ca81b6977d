"""The seam between a client's API and the life of a request.

A front end does four things for its API. It finds the client's key. It parses a body into a
`ParsedRequest`, which is in the workers' terms. Its `ResponseWriter` turns the workers' answers
back into the client's terms. And it shapes errors. Everything between, from routing to resuming a
stream, is the same for every API.
"""

import math
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass

import httpx
from msgspec import Struct, field
from starlette.routing import Route

from controlplane.capabilities import Engine
from proxy.api.route_help import RouteHelp
from proxy.budget import Account
from proxy.engines.openai_transcript import OpenAiTranscript
from proxy.engines.tokenizer import EngineTokenizer
from proxy.engines.transcript import Transcript
from proxy.http.parser import HttpRequest
from proxy.placement import Placer
from proxy.protocol.errors import ApiError
from proxy.protocol.fields import Fields, read
from proxy.protocol.sse import DONE, frame
from proxy.routing.settings import MinimalInstances
from proxy.tenants.limiter import Standing

# Each sequence is a connection to a worker, and a copy of the shared fields.
MAX_SEQUENCES = 256
MAX_FAN_OUT_BYTES = 256 * 1024 * 1024


class ResponseWriter:
    """Makes the client's answer from the sequences' answers. This one passes a single answer on."""

    rewrites_answers = rewrites_events = False
    reads_comments = True  # Whether this API's clients skip a comment, as the standard says.

    def __init_subclass__(cls) -> None:
        """Answers and events that need no rewriting are passed on faster, and in less memory."""
        cls.rewrites_answers = cls.whole is not ResponseWriter.whole
        cls.rewrites_events = cls.event is not ResponseWriter.event

    def whole(self, bodies: list[bytes]) -> bytes:
        """The body of an answer that is not streamed, from one for each sequence."""
        return bodies[0]

    def event(self, index: int, data: bytes) -> bytes:
        """The client's events for one of sequence `index`: none, one or several, each framed."""
        return frame(data)

    def held_bytes(self) -> int:
        """How much it has kept of the events, for its `ending`."""
        return 0

    def ping(self, comment: bytes) -> bytes:
        """What shows that a quiet stream is alive. `comment` is the proxy's, or a worker's."""
        return comment if self.reads_comments else b"\n"

    def ending(self) -> bytes:
        """The last bytes of a stream that went well."""
        return frame(DONE)

    def failure(self, error: ApiError, transcript: Transcript | None) -> bytes:
        """The last bytes of one that did not. `transcript` is that of the attempt that broke."""
        return frame(error.body)

    def reworded(self, error: ApiError) -> ApiError:
        """What routing or a worker has refused, in the words that this API's clients act on."""
        return error

    def needs_stream_for(self, error: ApiError) -> bool:
        """Whether a client that asked for a stream must get this error as an event of one."""
        return False


class ParsedRequest(Struct):
    """What a front end makes of a body.

    The workers get `bodies` as they are, so each must itself say `stream` and give its token limit.
    The fields of those names here are for the proxy.
    """

    path: bytes  # The route to call on the workers.
    model: str | None  # As the client named it.
    bodies: list[Fields]  # One for each sequence.
    stream: bool
    max_tokens: int | None = None
    transcript_type: type[Transcript] = OpenAiTranscript  # It reads that route's answers.
    writer: ResponseWriter = field(default_factory=ResponseWriter)
    engines: frozenset[Engine] | None = None  # If only some have the route.
    aggregated_only: bool = False
    needs_tool_parser: bool = False
    copied_bytes: int = 0  # What it holds that is not part of the request's body.
    cache_key: bytes = b""  # The client's `prompt_cache_key`. See `cache_key_in`.
    headers: bytes = b""  # Lines to add to the answer's head.


# For a route that needs the event loop or the account, as to tokenize or to translate. If it needs
# no worker to generate, it gives the JSON of its answer.
DeferredParse = Callable[[Account], Awaitable[ParsedRequest | bytes]]
Parser = Callable[[Fields], ParsedRequest | DeferredParse]
"""Raises `ApiError` for a bad body. For a large body it runs in a thread."""


@dataclass(frozen=True, kw_only=True)
class ReplicaView:
    """What a front end may know of the replica."""

    placer: Placer
    engine_tokenizer: EngineTokenizer
    to_workers: httpx.AsyncClient  # It carries the workers' key.
    unready_reason: Callable[[], str | None]
    minimal_instances: MinimalInstances
    lightllm_variant: str
    memory_bytes: int  # The size of the budget, of which caches take shares.


class FrontEnd:
    """One client API. Whatever a subclass does not override works as in OpenAI's."""

    title = ""  # What `GET /` and the OpenAPI description list its routes under.
    route_help: Mapping[str, RouteHelp] = {}  # What they say of each, by path.
    inference_routes: Mapping[tuple[str, str], Parser] = {}  # By method and path.
    routes: Collection[Route] = ()  # Its other routes on the public port, which Starlette answers.
    admin_routes: Collection[Route] = ()
    open_paths: Collection[str] = ()  # They need no key, since a balancer has none.
    # Prefixes of paths that are answered from memory. Like the open paths they count against no
    # limit, since a replica that is full must not look dead.
    uncounted_paths: Collection[str] = ()
    operator_paths: Collection[str] = ()  # Only the tenant `default` may call them.
    # One that only its clients send. They get its routes before any others with the same path.
    client_header = b""
    request_id_header = b""  # If its clients look for the id elsewhere than in `x-request-id`.

    def __init__(self, replica: ReplicaView) -> None:
        """Called once, at start-up. Routes that need the replica are set here."""

    def api_key(self, request: HttpRequest) -> bytes:
        """The key that the client gave, or nothing."""
        scheme, _, key = request.headers.get(b"authorization", b"").partition(b" ")
        return key.strip() if scheme.lower() == b"bearer" else b""

    def error_body(self, error: ApiError) -> bytes:
        """For an error that comes before the answer has begun."""
        return error.body

    def limit_headers(self, standing: Standing) -> bytes:
        """The lines that tell a client where it stands with one of its tenant's limits."""
        unit, limit, remaining, seconds = standing
        return (
            f"x-ratelimit-limit-{unit}: {limit}\r\n"
            f"x-ratelimit-remaining-{unit}: {remaining}\r\n"
            f"x-ratelimit-reset-{unit}: {math.ceil(seconds)}s\r\n"
        ).encode()


def cache_key_in(fields: Fields) -> bytes:
    """It is only a hint, so one that cannot be read is for the engine to judge."""
    try:
        return (read(fields, "prompt_cache_key", str) or "").encode()
    except ApiError:
        return b""


def check_fan_out(sequences: int, total_bytes: int = 0, *, exact: bool = True) -> None:
    if not 1 <= sequences <= MAX_SEQUENCES:
        found = sequences if exact else "more"
        message = f"Prompts times `n` must be from 1 to {MAX_SEQUENCES}, and it is {found}."
        raise ApiError(400, message, code="fan_out")
    if total_bytes > MAX_FAN_OUT_BYTES:
        message = f"Split into its sequences, the request exceeds {MAX_FAN_OUT_BYTES} bytes."
        raise ApiError(413, message, code="request_too_large")
