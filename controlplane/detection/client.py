"""A client for an engine's informational routes, any of which may be missing.

A route that is missing says something about the engine. A route that fails says nothing, so it
raises `NoAnswer`: no connection, a server error, or a 200 with a body that cannot be read.
"""

from typing import Any, TypeVar

import httpx
import msgspec

from controlplane.detection.info import KeyRefused, NoAnswer, NoHandOff

T = TypeVar("T")

INFO_TIMEOUT = 15.0  # SGLang asks its scheduler for server info, which waits behind a prefill.
MODELS = "/v1/models"

# What servers, and gateways in front of them, say of a route that they do not offer.
_MISSING = frozenset({400, 403, 404, 405, 410, 422, 501})
# For a trial hand-off. Its prompt fills no block, so it leaves nothing in a prefix cache.
_TRIAL = {"prompt": "One, two,", "max_tokens": 1}
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class ModelCard(msgspec.Struct):
    id: str = ""
    owned_by: str | None = None
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None

    @property
    def is_adapter(self) -> bool:
        return bool(self.parent) and self.parent != self.id


class _ModelList(msgspec.Struct):
    data: list[ModelCard]


class _Version(msgspec.Struct):
    version: str


class InfoClient:
    """Asks for each route at most once."""

    def __init__(self, client: httpx.AsyncClient, url: str) -> None:
        self.url = url
        self.settled: dict[str, bytes | None] = {}  # What `json_if_possible` need not ask again.
        self.open_question: str | None = None  # Why `json_if_possible` last went without.
        self._client = client
        self._bodies: dict[str, bytes | None] = {}

    def at(self, url: str) -> "InfoClient":
        """A client for another listener of the same engine."""
        return InfoClient(self._client, url)

    async def model_cards(self) -> list[ModelCard]:
        models = await self.json(MODELS, _ModelList)
        return models.data if models else []

    async def model_card(self) -> ModelCard:
        """That of the first base model listed."""
        return next((card for card in await self.model_cards() if not card.is_adapter), ModelCard())

    async def version(self) -> str:
        reply = await self.json("/version", _Version)
        return reply.version if reply else ""

    async def json(self, path: str, shape: type[T]) -> T | None:
        """None if the route is missing."""
        body = await self.body(path)
        try:
            return None if body is None else msgspec.json.decode(body, type=shape)
        except _UNREADABLE as error:
            raise NoAnswer(f"{self.url}{path} gives an unreadable answer: {error}") from None

    async def json_if_possible(self, path: str, shape: type[T]) -> T | None:
        """For a route that may fail for ever on an engine that serves well."""
        if path in self.settled:
            self._bodies[path] = self.settled[path]
        try:
            reply = await self.json(path, shape)
        except NoAnswer as failure:
            self.open_question = str(failure)
            return None
        self.settled[path] = self._bodies[path]
        return reply

    async def offers(self, path: str, shape: type[msgspec.Struct]) -> bool:
        """Whether the route answers in this shape. Another engine may have one of the same name."""
        body = await self.body(path)
        if body is None or not body.lstrip().startswith(b"{"):
            return False
        await self.json(path, msgspec.Raw)  # An object that is cut short might have fitted.
        try:
            msgspec.json.decode(body, type=shape)
        except _UNREADABLE:
            return False
        return True

    async def body(self, path: str) -> bytes | None:
        """None if the route is missing."""
        if path not in self._bodies:
            self._bodies[path] = await self._fetch(path)
        return self._bodies[path]

    async def leg(self, name: str, fields: dict[str, Any], shape: type[T]) -> T:
        """Send a tiny completion as the leg of this name. Raises `NoHandOff` if it is refused."""
        url = self.url + "/v1/completions"
        try:
            reply = await self._client.post(url, json=_TRIAL | fields, timeout=INFO_TIMEOUT)
        except httpx.HTTPError as error:
            raise NoAnswer(f"{url}: {error!r}") from error
        if reply.status_code == 401:
            raise KeyRefused(f"{url} answers 401: check --worker-api-key")
        if not reply.is_success:
            may_pass = reply.is_server_error or reply.status_code in (408, 429)
            said = f"it answers a {name} leg with {reply.status_code}: {reply.text:.240}"
            raise NoAnswer(said) if may_pass else NoHandOff(said)
        try:
            return msgspec.json.decode(reply.content, type=shape)
        except _UNREADABLE as error:
            raise NoHandOff(f"its answer to a {name} leg is of no use: {error}") from None

    async def _fetch(self, path: str) -> bytes | None:
        try:
            reply = await self._client.get(self.url + path, timeout=INFO_TIMEOUT)
        except httpx.HTTPError as error:
            raise NoAnswer(f"{self.url}{path}: {error!r}") from error
        if reply.is_success:
            return reply.content
        answer = f"{self.url}{path} answers {reply.status_code}"
        if reply.status_code == 401:
            raise KeyRefused(f"{answer}: check --worker-api-key")
        if path == MODELS and reply.status_code not in (404, 405, 501):
            raise NoAnswer(answer)  # Without a name, a worker would join every model's pool.
        if reply.status_code in _MISSING or reply.is_redirect:
            return None
        raise NoAnswer(answer)
