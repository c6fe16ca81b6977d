"""What a front end tells people about a route. It is only shown, and checks no request."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Array = list[Any]
Object = dict[str, Any]
HELLO = [{"role": "user", "content": "Hello"}]


@dataclass(frozen=True)
class RouteHelp:
    summary: str
    example: Object | None = None  # Of a body, if the route takes one.
    # The Python types of the body's main fields, by name. Any body may also name a `model`.
    required: Mapping[str, object] = field(default_factory=dict)
    optional: Mapping[str, object] = field(default_factory=dict)
    query: tuple[str, ...] = ()  # Parameters, all of them optional.
    streams: bool = False  # Whether it can answer with server-sent events.
    media_type: str | None = "application/json"  # Of its whole answer, if it ever gives one.
