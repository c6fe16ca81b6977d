"""The seam between an agent and the engine beside it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol

from starlette.routing import BaseRoute

from controlplane.detection import EngineInfo
from controlplane.registry.outlook import Outlook

# Opens a view of the cluster's load. It is dear, so an agent keeps one only while it has a need.
OpenOutlook = Callable[[], AbstractAsyncContextManager[Outlook]]


@dataclass(frozen=True)
class Found:
    """An engine that is ready for requests."""

    url: str  # As the agent reaches it.
    facts: EngineInfo


class EngineLink(Protocol):
    """An agent calls `up` and `down` in turn. Either may be cancelled."""

    @property
    def routes(self) -> Sequence[BaseRoute]:
        """Routes to add to the agent's listener, behind the cluster secret."""

    async def up(self) -> Found:
        """Wait until the engine is well. Raises `DetectionError` if it cannot be used."""

    async def down(self, found: Found, worker_id: str) -> str:
        """Wait until the engine that was found has failed, and say how."""
