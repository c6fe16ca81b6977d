"""`GET /` and `GET /openapi.json`, which say what this is and which routes it has.

Both are made from the tables by which the front ends' routes are served, so they list a route
whether or not its front end has help for it. They tell nothing of the cluster. Still they need a
key wherever inference does: nobody else has a use for them, and `/` is also a route for inference,
which must not become an open path.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from importlib.metadata import version
from typing import NamedTuple

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, compile_path

from controlplane.tenancy.policy import DEFAULT_TENANT
from proxy.api.front_end import FrontEnd
from proxy.api.route_help import Object, RouteHelp
from proxy.protocol.errors import ApiError

OPENAPI_PATH = "/openapi.json"
NAME = "Muster"
ABOUT = "An inference API in front of a cluster of LLM workers."

_HELP = {
    "/": RouteHelp("What this is, and its routes"),
    OPENAPI_PATH: RouteHelp("The same routes in OpenAPI 3.1"),
}
_JSON = "application/json"
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}
_DETAILS = (
    "Only the main fields of each body are described. The others, and the answers, are those of "
    "the API that the route is listed under. A key is needed only in a cluster that has keys."
)


class _Operation(NamedTuple):
    method: str
    path: str  # With `{name}` for a parameter.
    owner: FrontEnd
    help: RouteHelp


class IndexApi(FrontEnd):
    title = "This description"
    route_help = _HELP

    def __init__(self, others: Sequence[FrontEnd]) -> None:
        self._front_ends = [*others, self]
        self.routes = [Route("/", self._index), Route(OPENAPI_PATH, self._openapi)]

    async def _index(self, request: Request) -> Response:
        return Response(self._index_text, media_type=_JSON)

    async def _openapi(self, request: Request) -> Response:
        return Response(self._openapi_text, media_type=_JSON)

    @cached_property
    def _index_text(self) -> bytes:
        routes: dict[str, dict[str, str]] = {}
        for each in _operations(self._front_ends):
            group = routes.setdefault(_title(each.owner), {})
            group[f"{each.method} {each.path}"] = each.help.summary
        about = {"name": NAME, "version": version("muster"), "description": ABOUT}
        return _readable(about | {"openapi": OPENAPI_PATH, "routes": routes})

    @cached_property
    def _openapi_text(self) -> bytes:
        paths: dict[str, Object] = {}
        for each in _operations(self._front_ends):
            methods = paths.setdefault(each.path, {})
            first = methods.setdefault(each.method.lower(), _describe(each))
            if first["tags"] != [_title(each.owner)] and (header := each.owner.client_header):
                meaning = f"With this header, the answer is that of {_title(each.owner)}."
                first["parameters"].append(
                    _parameter(header.decode(), "header") | {"description": meaning}
                )
        about = {"title": NAME, "version": version("muster"), "description": f"{ABOUT} {_DETAILS}"}
        return _readable(
            {
                "openapi": "3.1.0",
                "info": about,
                "security": [*({name: []} for name in _KEYS), {}],
                "paths": paths,
                "components": {"securitySchemes": _KEYS},
            }
        )


def _operations(front_ends: Sequence[FrontEnd]) -> Iterator[_Operation]:
    for owner in front_ends:
        others = [
            (method, route.path_format)
            for route in owner.routes
            for method in sorted(route.methods or ["GET"])
            if method != "HEAD"  # Starlette adds it to every GET.
        ]
        for method, path in (*owner.inference_routes, *others):
            unexplained = RouteHelp("", {} if (method, path) in owner.inference_routes else None)
            yield _Operation(method, path, owner, owner.route_help.get(path, unexplained))


def _describe(operation: _Operation) -> Object:
    method, path, owner, told = operation
    answers = filter(None, [told.media_type, told.streams and "text/event-stream"])
    error = msgspec.json.decode(owner.error_body(ApiError(400, "What is wrong.")))
    described: Object = {
        "tags": [_title(owner)],
        "summary": told.summary,
        "parameters": [
            *(_parameter(name, "path") | {"required": True} for name in compile_path(path)[2]),
            *(_parameter(name, "query") for name in told.query),
        ],
        "responses": {
            "200": {"description": "The answer.", "content": {kind: {} for kind in answers}},
            "default": {"description": "An error.", "content": {_JSON: {"example": error}}},
        },
    }
    if told.example is not None and method != "GET":
        content = {"schema": _body_schema(told), "example": told.example}
        described["requestBody"] = {"required": True, "content": {_JSON: content}}
    if path in owner.open_paths:
        described["security"] = []
    if path in owner.operator_paths:
        described["description"] = f"Only for the tenant `{DEFAULT_TENANT}`."
    return described


def _body_schema(told: RouteHelp) -> Object:
    properties = {name: msgspec.json.schema(kind) for name, kind in told.required.items()}
    for name, kind in {"model": str, **told.optional}.items():
        properties[name] = {"anyOf": [msgspec.json.schema(kind), {"type": "null"}]}
    return {"type": "object", "properties": properties, "required": list(told.required)}


def _parameter(name: str, place: str) -> Object:
    return {"name": name, "in": place, "schema": {"type": "string"}}


def _title(front_end: FrontEnd) -> str:
    return front_end.title or type(front_end).__name__


def _readable(document: object) -> bytes:
    """Indented, since its first reader has typed `curl`."""
    return msgspec.json.format(msgspec.json.encode(document)) + b"\n"
