"""A client for an engine's informational routes, any of which may be missing."""

from typing import TypeVar

import httpx
import msgspec

from controlplane.detection.info import DetectionError, NoAnswer

T = TypeVar("T")

INFO_TIMEOUT = 15.0  # SGLang asks its scheduler for server info, which waits behind a prefill.
NOT_YET = frozenset({429, 502, 503, 504})  # Other errors only mean that a route is not offered.


class ModelCard(msgspec.Struct):
    id: str = ""
    owned_by: str | None = None
    root: str | None = None
    max_model_len: int | None = None


class _ModelList(msgspec.Struct):
    data: list[ModelCard]


class _Version(msgspec.Struct):
    version: str


class InfoClient:
    """Asks for each route at most once."""

    def __init__(self, client: httpx.AsyncClient, url: str) -> None:
        self.url = url
        self._client = client
        self._bodies: dict[str, bytes] = {}

    async def model_card(self) -> ModelCard:
        """The first model listed. Adapters come after their base model."""
        models = await self.json("/v1/models", _ModelList)
        return models.data[0] if models and models.data else ModelCard()

    async def version(self) -> str:
        reply = await self.json("/version", _Version)
        return reply.version if reply else ""

    async def json(self, path: str, shape: type[T]) -> T | None:
        """None if the route is missing or answers in another shape."""
        try:
            return msgspec.json.decode(await self.body(path), type=shape)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return None

    async def body(self, path: str) -> bytes:
        """Empty if the route is missing."""
        if path not in self._bodies:
            self._bodies[path] = await self._fetch(path)
        return self._bodies[path]

    async def _fetch(self, path: str) -> bytes:
        try:
            reply = await self._client.get(self.url + path, timeout=INFO_TIMEOUT)
        except httpx.HTTPError as error:
            raise NoAnswer(f"{self.url}{path}: {error!r}") from error
        if reply.status_code in NOT_YET:
            raise NoAnswer(f"{self.url}{path} answers {reply.status_code}")
        if reply.status_code == 401:
            raise DetectionError(f"{self.url}{path} answers 401: check --worker-api-key")
        return reply.content if reply.is_success else b""
