"""From a parsed request to its sequences, and from their answers back to one reply."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import cache
from math import inf
from time import monotonic

from msgspec import structs

from controlplane.capabilities import Engine
from proxy.api.front_end import ParsedRequest, ResponseWriter, check_fan_out
from proxy.api.headers import for_workers, is_repeat, session_of
from proxy.budget import SEQUENCE_BYTES, Account
from proxy.engines import lora
from proxy.http.parser import HttpRequest
from proxy.http.reply import JSON, Reply, StreamFormat
from proxy.lifecycle.dispatcher import Dispatch, client_error_for
from proxy.lifecycle.relays import Relay, StreamRelay, WholeRelay
from proxy.lifecycle.sink import EventSink, without_hit
from proxy.placement import Placer, Selection
from proxy.prompts.bodies import prompt_field
from proxy.protocol import outline
from proxy.protocol.chunks import MALFORMED
from proxy.protocol.errors import ApiError, detach
from proxy.protocol.fields import SMALL_BYTES, Fields, raw, without
from proxy.request import InferenceRequest, Sequence
from proxy.routing.errors import NotReady, Refusal
from proxy.routing.prefix_index import session_key
from proxy.routing.requests import UNREAD, Share, Siblings, Tier
from proxy.tenants.directory import Directory
from proxy.tenants.tenant import SALT_FIELD, Tenant
from proxy.tenants.usage import ask_for_usage

FIELD_BYTES = 256  # A field's name, and its places in the few copies of a sequence's top level.
USUAL_FIELDS = 32  # These are part of `SEQUENCE_BYTES`.

_FLEX = Tier.FLEX  # Python 3.11 is slow to find an enum's members.


class InferenceHandler:
    def __init__(
        self,
        placer: Placer,
        dispatch: Dispatch,
        directory: Directory,
        awaited: Callable[[], str | None],
        total_timeout: float | None,
    ) -> None:
        """`awaited` says what the replica still waits for at start-up, if anything."""
        self._placer = placer
        self._dispatch = dispatch
        self._directory = directory
        self._awaited = awaited
        self._total_timeout = total_timeout

    def admit(
        self, parsed: ParsedRequest, http: HttpRequest, account: Account, share: Share
    ) -> list[Sequence]:
        """Make the request and its sequences. Raises if there is no such model, or no room."""
        bodies, headers = parsed.bodies, for_workers(http)
        lora_path = lora.named_in(bodies[0]) if lora.FIELD in bodies[0] else ""
        selection = self._select(parsed.model, lora_path)
        is_flex = share.tier is _FLEX
        if len(bodies) > 1 or len(bodies[0]) > USUAL_FIELDS or parsed.copied_bytes or is_flex:
            _charge_for_extras(parsed, account, is_flex=is_flex)
        request = InferenceRequest(
            http.headers[b"x-request-id"],
            selection.model,
            parsed.stream,
            account,
            http.arrived,
            inf if self._total_timeout is None else monotonic() + self._total_timeout,
            parsed.engines,
            parsed.aggregated_only,
            parsed.needs_tool_parser,
        )
        tenant: Tenant = http.caller
        session = session_of(http) or parsed.cache_key
        sequences = []
        for fields in bodies:
            if lora.FIELD in fields:  # Each prompt of a batch may have an adapter of its own.
                if (own := lora.named_in(fields)) != lora_path:
                    lora_path, selection = own, self._select(parsed.model, own)
                    request = structs.replace(request, model=selection.model)
                fields = without(fields, lora.FIELD)
            if selection.name and selection.name != parsed.model:  # Engines insist on their own.
                fields = fields | {"model": raw(selection.name)}
            sequence = request.sequence(parsed.path, fields, headers, parsed.max_tokens)
            sequence.routing.name, sequence.routing.share = selection.name, share
            sequence.routing.is_repeat = is_repeat(http)
            if session:
                sequence.routing.session = session_key(session)
            if selection.lora:
                self._require_adapter(sequence, selection)
            if tenant.policy.own_cache or SALT_FIELD in fields:
                self._salt(sequence, tenant, session)
            sequences.append(sequence)
        # Routing by targets needs the count too, since an event may hold several tokens.
        if parsed.stream and (
            self._directory.counts_usage or self._placer.has_targets(request.model)
        ):
            ask_for_usage(sequences, self._placer)
        return sequences

    def serve(
        self, parsed: ParsedRequest, sequences: list[Sequence], reply: Reply
    ) -> Awaitable[None]:
        """Answer the client. Raises `ApiError` if any sequence fails."""
        answering = (self._stream if parsed.stream else self._whole)(parsed, sequences, reply)
        if sequences[0].request.deadline == inf:
            return answering
        return self._until_deadline(answering, sequences)

    async def _stream(self, parsed: ParsedRequest, sequences: list[Sequence], reply: Reply) -> None:
        writer, hides_hits = parsed.writer, self._hides_hits(sequences[0])
        relays = [
            StreamRelay(
                parsed.transcript_type, EventSink(reply, writer, i, each.hides_usage, hides_hits)
            )
            for i, each in enumerate(sequences)
        ]
        reply.stream_format = StreamFormat(
            writer.ping, lambda error: writer.failure(error, relays[0].transcript)
        )
        if len(sequences) == 1:
            await self._dispatch(sequences[0], relays[0])
        else:
            await self._run_together(sequences, relays)
        if (kept := writer.held_bytes()) > SMALL_BYTES:
            reply.account.afford(4 * kept)  # Itself, and then quoted, encoded and framed.
        try:
            ending = writer.ending()
        except MALFORMED:
            raise _malformed() from None
        reply.end(ending)

    async def _whole(self, parsed: ParsedRequest, sequences: list[Sequence], reply: Reply) -> None:
        relays = [WholeRelay(parsed.transcript_type) for _ in sequences]
        if len(sequences) == 1:
            await self._dispatch(sequences[0], relays[0])
        else:
            await self._run_together(sequences, relays)
        body = relays[0].body
        if parsed.writer.rewrites_answers or relays[0].charged:
            body = _written(parsed.writer, relays, reply.account)
        route = relays[0].route_header
        reply.send(
            200, body, JSON + (without_hit(route) if self._hides_hits(sequences[0]) else route)
        )

    def _hides_hits(self, sequence: Sequence) -> bool:
        """Routing may predict a hit on another tenant's salted blocks, which nobody may learn."""
        return self._directory.has_own_caches and any(
            engine.can.omit_salts for engine in self._placer.engines_of(sequence.request.model)
        )

    async def _until_deadline(self, answering: Awaitable[None], sequences: list[Sequence]) -> None:
        def expire() -> None:
            for sequence in sequences:
                if not sequence.timeline.ended:
                    sequence.timeline.status = 504  # Or it would count as a client that left.

        seconds = sequences[0].request.deadline - monotonic()
        timer = asyncio.get_running_loop().call_later(seconds, expire)
        try:
            async with asyncio.timeout(seconds):
                await answering
        except TimeoutError:
            limit = f"this proxy's --total-timeout of {self._total_timeout:g} s"
            message = f"The answer took longer than {limit}."
            raise ApiError(504, message, code="total_timeout") from None
        finally:
            timer.cancel()

    async def _run_together(self, sequences: list[Sequence], relays: Iterable[Relay]) -> None:
        """The first to fail cancels the rest."""
        siblings = Siblings()
        for sequence in sequences:
            sequence.routing.siblings = siblings
        with suppress(Refusal):  # Each sequence will meet it again, and be counted.
            await self._read_each_prompt_once(sequences)
        try:
            async with asyncio.TaskGroup() as group:
                for sequence, relay in zip(sequences, relays, strict=True):
                    group.create_task(self._dispatch(sequence, relay))
        except ExceptionGroup as failures:
            first, *others = failures.exceptions
            for other in others:
                detach(other)
            raise first from None

    async def _read_each_prompt_once(self, sequences: list[Sequence]) -> None:
        """A prompt's samples stand next to each other, and refer to the very same value."""
        for earlier, sequence in zip([None, *sequences], sequences, strict=False):
            request, routing = sequence.request, sequence.routing
            if (
                earlier
                and prompt_field(earlier.fields)[1] is prompt_field(sequence.fields)[1]
                and earlier.routing.lora == routing.lora
            ):
                routing.prompt = earlier.routing.prompt
            elif routing.prompt is UNREAD:
                await self._placer.read_prompt(request.model, routing, request.account)

    def _require_adapter(self, sequence: Sequence, selection: Selection) -> None:
        routing, able = sequence.routing, lora.able_engines(sequence.path, selection.is_listed)
        routing.lora, routing.lora_is_listed = selection.lora, selection.is_listed
        routing.engines = able & (routing.engines or able)
        engines = self._placer.engines_of(selection.model)
        if not routing.engines or (engines and engines.isdisjoint(able)):
            message = "This model's engine would ignore the adapter on this route."
            raise ApiError(400, message, code="no_suitable_worker", param="model")

    def _salt(self, sequence: Sequence, tenant: Tenant, session: bytes) -> None:
        routing, able = sequence.routing, _salting_engines(sequence.path)
        routing.fields = sequence.fields = tenant.salted(sequence.fields)
        if not tenant.policy.own_cache:
            return
        sequence.needs_salt = True
        if session:
            routing.session = session_key(b"%b %b" % (tenant.name.encode(), session))
        routing.engines = able & (routing.engines or able)
        engines = self._placer.engines_of(sequence.request.model)
        if not routing.engines or (engines and engines.isdisjoint(routing.engines)):
            message = (
                "This tenant has a cache of its own (`own_cache`), and this model's engine takes "
                "no cache salt on this route."
            )
            raise ApiError(400, message, code="no_cache_salt", param="model")

    def _select(self, name: str | None, lora_path: str) -> Selection:
        try:
            return self._placer.select(name, lora_path)
        except NotReady as refusal:
            raise client_error_for(NotReady(self._awaited() or str(refusal))) from None
        except Refusal as refusal:
            raise client_error_for(refusal) from None


@cache  # The paths are those that our code names.
def _salting_engines(path: bytes) -> frozenset[Engine]:
    return Engine.which(lambda can: path.decode() in can.salted_routes)


def _charge_for_extras(parsed: ParsedRequest, account: Account, *, is_flex: bool) -> None:
    """Charge for more than the one ordinary sequence that every request is admitted with."""
    bodies = parsed.bodies
    further = len(bodies) - 1
    if further:
        check_fan_out(len(bodies), sum(map(_size, bodies)))
    unusual_fields = sum(max(0, len(fields) - USUAL_FIELDS) for fields in bodies)
    size = further * SEQUENCE_BYTES + unusual_fields * FIELD_BYTES + parsed.copied_bytes
    account.admit(size, further)
    if is_flex:
        account.admit_as_flex()


def _written(writer: ResponseWriter, relays: list[WholeRelay], account: Account) -> bytes:
    """The client's answer. From here on it is the reply's to account for."""
    bodies = [relay.body for relay in relays]
    if writer.rewrites_answers and sum(map(len, bodies)) > SMALL_BYTES:
        account.afford(sum(map(outline.decoded_size, bodies)))
    for relay in relays:
        if relay.charged:
            account.free(relay.charged)
    try:
        return writer.whole(bodies)
    except MALFORMED:
        raise _malformed() from None


def _malformed() -> ApiError:
    return ApiError(502, "A worker sent a malformed answer.", code="worker_error")


def _size(fields: Fields) -> int:
    return sum(len(name) + len(value) for name, value in fields.items())
