"""The public port: who may call it, and which front end answers which route."""

import asyncio
import random
from collections.abc import Callable, Iterable
from functools import partial
from urllib.parse import parse_qsl

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute

from controlplane.tenancy.policy import DEFAULT_TENANT
from proxy.api.front_end import DeferredParse, FrontEnd, ParsedRequest, Parser, cache_key_in
from proxy.api.inference import InferenceHandler
from proxy.engines import drop_handoff_fields
from proxy.http.asgi import call_asgi
from proxy.http.parser import HttpRequest
from proxy.http.reply import JSON, Reply
from proxy.lifecycle.dispatcher import client_error_for
from proxy.placement import NotReady
from proxy.placement.names import ALLOWED_NAMES
from proxy.protocol.errors import ApiError, bad_field, detach
from proxy.protocol.fields import NULL, Fields, parse_body, raw, read
from proxy.request import CLIENT_LEFT, Sequence
from proxy.routing.requests import Share
from proxy.tenants.directory import Directory
from proxy.tenants.limiter import Grant, Limiter
from proxy.tenants.tenant import PRIORITY_FIELD, TIER_FIELD, Tenant
from proxy.tenants.usage import Ending, ending_of

MAX_INLINE_BYTES = 1 << 20  # Checking a larger body could hold up other requests' tokens.

_REPLY_HEADERS = b"x-muster-replica: %b\r\nx-request-id: %b\r\n"


class PublicApi:
    """The application behind the public HTTP server."""

    def __init__(
        self,
        front_ends: list[FrontEnd],
        inference: InferenceHandler,
        *,
        replica_id: str,
        directory: Directory,
        limiter: Limiter,
        awaited: Callable[[], str | None],
        allows_templates: bool,
        on_refusal: Callable[[ApiError], None],
        on_end: Callable[[HttpRequest | None, Ending], None],
    ) -> None:
        """`awaited` says what the replica still waits for at start-up, if anything.

        `on_refusal` learns of the requests that were never dispatched. `on_end` learns of all, if
        usage is counted.
        """
        self._front_ends = front_ends
        self._inference = inference
        self._parsers = {
            route: parse for each in front_ends for route, parse in each.inference_routes.items()
        }
        self._owners = {path: each for each in front_ends for _, path in each.inference_routes}
        routes = [route for each in front_ends for route in each.routes]
        # A path can have inference for one method and a plain route for another, as `/` has.
        self._methods = {path: {m for m, p in self._parsers if p == path} for path in self._owners}
        for route in routes:
            if route.path in self._methods:
                self._methods[route.path] |= route.methods or set()
        self._starlette = {
            each: starlette_app([*each.routes, *routes], each.error_body) for each in front_ends
        }
        self._open_paths = frozenset(path for each in front_ends for path in each.open_paths)
        self._operator_paths = frozenset(p for each in front_ends for p in each.operator_paths)
        self._uncounted = tuple(path for each in front_ends for path in each.uncounted_paths)
        self._replica_id = replica_id.encode()
        self._directory = directory
        self._awaited = awaited
        self._allows_templates = allows_templates
        self._limiter = limiter
        self._on_refusal = on_refusal
        self._on_end = on_end

    def admit(self, request: HttpRequest) -> bool:
        if request.path in self._open_paths:
            return False
        directory = self._directory
        request.caller = self._tenant_of(request) if directory.needs_key else directory.default
        if request.headers.get(b"content-encoding", b"").lower() not in (b"", b"identity"):
            message = "Compressed bodies, such as gzip, are not read: send no Content-Encoding."
            raise ApiError(415, message, headers={"accept-encoding": "identity"})
        return not request.path.startswith(self._uncounted)

    def _tenant_of(self, request: HttpRequest) -> Tenant:
        if reason := self._directory.unready_reason():
            raise client_error_for(NotReady(self._awaited() or reason))
        keys = self._owner(request).api_key(request), request.headers.get(b"x-api-key", b"")
        return self._directory.tenant_of(keys)

    def refused(self, error: ApiError, request: HttpRequest | None) -> None:
        self._on_refusal(error)
        self._note_end(request, Ending(error.status, error))

    def _note_end(self, request: HttpRequest | None, ending: Ending) -> None:
        if self._directory.counts_usage:
            self._on_end(request, ending)

    def error_shape(self, request: HttpRequest | None) -> Callable[[ApiError], bytes]:
        return (self._owner(request) if request else self._front_ends[0]).error_body

    async def handle(self, http: HttpRequest, reply: Reply) -> None:
        request_id = http.headers.get(b"x-request-id") or b"%032x" % random.getrandbits(128)
        http.headers[b"x-request-id"] = request_id
        reply.headers += _REPLY_HEADERS % (self._replica_id, request_id)
        if name := self._owner(http).request_id_header:
            reply.headers += b"%b: %b\r\n" % (name, request_id)
        tenant: Tenant = http.caller or self._directory.default  # An open path has no caller.
        if tenant.models is not None:
            ALLOWED_NAMES.set(tenant.models)
        parse = self._parsers.get((http.method, http.path))
        if parse is None:
            await self._answer_otherwise(http, reply)
            if http.caller:
                self._note_end(http, Ending(reply.status))
            return
        try:
            parsed: ParsedRequest | DeferredParse | bytes
            if len(http.body) > MAX_INLINE_BYTES:
                parsed, share = await reply.account.in_thread(partial(self._parse, http, parse))
            else:
                parsed, share = self._parse(http, parse)
            if callable(parsed):
                parsed = await parsed(reply.account)
                if isinstance(parsed, bytes):
                    reply.send(200, parsed, JSON)
                    self._note_end(http, Ending(200))
                    return
            sequences = self._inference.admit(parsed, http, reply.account, share)
        except ApiError as error:
            self.refused(error, http)
            reply.refuse(error)
            return
        except BaseException as failure:
            self._note_end(http, Ending(_status_after(failure)))
            raise
        reply.headers += parsed.headers
        await self._serve(http, parsed, sequences, reply)

    async def _serve(
        self, http: HttpRequest, parsed: ParsedRequest, sequences: list[Sequence], reply: Reply
    ) -> None:
        status, error, grant = 200, None, None
        try:
            if http.caller.is_limited:
                grant = await self._within_limits(http, sequences, reply)
            await self._inference.serve(parsed, sequences, reply)
        except ApiError as failure:
            detach(failure)
            status, error = failure.status, failure
            reworded = parsed.writer.reworded(failure)
            if parsed.stream and parsed.writer.needs_stream_for(reworded):
                reply.begin()
            reply.refuse(reworded)
        except BaseException as failure:
            status = _status_after(failure)
            raise
        finally:
            if grant or self._directory.counts_usage:
                ending = ending_of(sequences, status, error)
                if grant:
                    self._limiter.settle(grant, ending)
                self._on_end(http, ending)

    async def _within_limits(
        self, http: HttpRequest, sequences: list[Sequence], reply: Reply
    ) -> Grant | None:
        try:
            return await self._limiter.admit(sequences)
        except ApiError as error:
            self._on_refusal(error)
            raise
        finally:
            standings = self._limiter.standings(http.caller.name)
            reply.headers += b"".join(map(self._owner(http).limit_headers, standings))

    def _parse(
        self, http: HttpRequest, parse: Parser
    ) -> tuple[ParsedRequest | DeferredParse, Share]:
        tenant: Tenant = http.caller
        if http.method == "GET":
            query = parse_qsl(http.query.decode("latin-1"))
            return parse({name: raw(value) for name, value in query}), tenant.share
        fields, share = parse_body(http.body), tenant.share
        if not self._allows_templates:
            _refuse_templates(fields)
        if TIER_FIELD in fields:  # No engine acts on it, and some refuse it.
            share = tenant.share_for(fields)
            del fields[TIER_FIELD]
        if PRIORITY_FIELD in fields and not tenant.may_go_first:
            del fields[PRIORITY_FIELD]  # Whatever its value: engines differ in which end is first.
        parsed = parse(drop_handoff_fields(fields))
        if "prompt_cache_key" in fields and isinstance(parsed, ParsedRequest):
            parsed.cache_key = cache_key_in(fields)
        return parsed, share

    async def _answer_otherwise(self, http: HttpRequest, reply: Reply) -> None:
        if (allowed := self._methods.get(http.path)) and http.method not in allowed:
            message = f"Method Not Allowed: {http.method} {http.path}"
            reply.refuse(ApiError(405, message, headers={"allow": ", ".join(sorted(allowed))}))
        elif http.path in self._operator_paths and http.caller.name != DEFAULT_TENANT:
            message = f"{http.path} needs a key of the tenant `{DEFAULT_TENANT}`."
            reply.refuse(ApiError(403, message, code="permission_denied"))
        else:
            await call_asgi(self._starlette[self._owner(http)], http, reply)

    def _owner(self, request: HttpRequest) -> FrontEnd:
        if owner := self._owners.get(request.path):
            return owner
        for each in self._front_ends:
            if each.client_header in request.headers:
                return each
        for each in self._front_ends:
            if any(route.path_regex.match(request.path) for route in each.routes):
                return each
        return self._front_ends[0]


def starlette_app(
    routes: Iterable[BaseRoute],
    error_body: Callable[[ApiError], bytes] = lambda error: error.body,
) -> Starlette:
    """An application whose errors, its own 404s included, have the shape of a client API's."""

    def render(request: Request, error: Exception) -> Response:
        detach(error)
        path = request.scope["path"]
        if isinstance(error, HTTPException):
            message = f"{error.detail}: {request.method} {path}"
            error = ApiError(error.status_code, message, headers=dict(error.headers or {}))
        assert isinstance(error, ApiError)
        return Response(error_body(error), error.status, error.headers, "application/json")

    app = Starlette(routes=[*routes], exception_handlers={ApiError: render, HTTPException: render})
    app.router.redirect_slashes = False
    return app


def _status_after(failure: BaseException) -> int:
    return CLIENT_LEFT if isinstance(failure, asyncio.CancelledError) else 500


def _refuse_templates(body: Fields) -> None:
    """A chat template is code, so an operator can keep clients' own from the workers.

    This goes for every route, since engines also render chats for embeddings and reranking.
    """
    arguments = read(body, "chat_template_kwargs", Fields) or {}  # Some engines obey one there.
    if any(fields.get("chat_template", NULL) != NULL for fields in (body, arguments)):
        raise bad_field("chat_template", "is not allowed: `allow_request_chat_template` is off")
