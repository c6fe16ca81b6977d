"""The check that a worker which is offered for any role can take both legs of a hand-off.

What the engine says of itself comes first, since a leg that it is not set up for may end its
process. Then its module's `try_hand_off` sends a tiny request, once for each start of the engine.
A worker that fails still serves whole requests, and its record says why it does no more.
"""

from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from controlplane.detection.client import InfoClient
from controlplane.detection.info import EngineInfo, NoAnswer, NoHandOff
from controlplane.workers import Role

MAX_REASON_LENGTH = 400  # It may quote the engine, and every replica holds every record.
_TRIAL = "hand-off"  # Its key among the client's settled questions, whose others are routes.

Trial = Callable[[InfoClient, EngineInfo], Awaitable[None]]


async def checked(server: InfoClient, info: EngineInfo, trial: Trial) -> EngineInfo:
    failure = info.any_role_failure or await _failure_of(trial, server, info)
    return replace(
        info,
        role=Role.AGGREGATED,
        any_role=not failure,
        any_role_failure=failure[:MAX_REASON_LENGTH],
    )


async def _failure_of(trial: Trial, server: InfoClient, info: EngineInfo) -> str:
    if _TRIAL not in server.settled:
        try:
            await trial(server, info)
            server.settled[_TRIAL] = None
        except NoHandOff as failure:
            server.settled[_TRIAL] = str(failure).encode()
        except NoAnswer as failure:  # It may only be busy, so it is asked again later.
            server.open_question = str(failure)
            return f"its trial hand-off has yet to be answered ({failure})"
    return (server.settled[_TRIAL] or b"").decode()
