"""What an engine says about itself: which one it is, and what it serves.

An engine's module has `OWNER`, its `owned_by` in `/v1/models`; `recognize`, which tells by other
routes whether a server runs that engine; and `describe`, which fills in an `EngineInfo`. One whose
workers can take any role also has `try_hand_off`. An engine without a module is described by its
`/v1/models` alone, and the agent's flags give the rest.

`detect` reads everything once. `refresh` reads again the little that a running engine can change,
and is cheap enough to repeat. Both raise `NoAnswer` if a look-up fails, and never guess. Only the
routes that a sound engine may never manage to answer are left as an `open_question`. A `Detector`
does both for one address, and asks those again.
"""

import time
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import httpx
from msgspec.structs import replace

from controlplane.backoff import Backoff
from controlplane.capabilities import Engine
from controlplane.detection import any_role, lightllm, sglang, trtllm, vllm
from controlplane.detection.client import MODELS, InfoClient, ModelCard
from controlplane.detection.info import (
    DetectionError,
    EngineInfo,
    EventSource,
    Hints,
    KeyRefused,
    NoAnswer,
)
from controlplane.workers import Role

Facts = EngineInfo  # Its name in release 0.1.0.

__all__ = [
    "REFRESH_PERIOD",
    "DetectionError",
    "Detector",
    "EngineInfo",
    "EventSource",
    "Facts",
    "Hints",
    "NoAnswer",
    "detect",
    "override",
    "refresh",
    "trial_for",
]

REFRESH_PERIOD = 1.0  # Engines load adapters, change weights and switch roles, and tell no one.
QUESTION_PAUSES = (2.0, 300.0)  # A route that always fails logs a traceback each time.

# Tried in this order. An engine needs no module here: it is then named with `--engine`.
_DETECTORS: dict[Engine, ModuleType] = {
    module.ENGINE: module for module in (sglang, trtllm, lightllm, vllm)
}
_OWNERS: dict[str | None, Engine] = {module.OWNER: name for name, module in _DETECTORS.items()}
_DEFAULT_ENGINE = Engine.OPENAI  # For a server that none of them recognizes.
_NO_HINTS = Hints()


async def detect(
    client: httpx.AsyncClient, url: str, engine: Engine | None = None, hints: Hints = _NO_HINTS
) -> EngineInfo:
    """Ask the server at `url` about itself. Raises `NoAnswer` if asking again may help."""
    return await _detect(InfoClient(client, url), engine, hints)


class Detector:
    """Follows the engine at one address, and goes back to any question that was left open."""

    def __init__(
        self, client: httpx.AsyncClient, url: str, engine: Engine | None, hints: Hints
    ) -> None:
        self._client = client
        self._url = url
        self._engine = engine
        self._hints = hints
        self._settled: dict[str, bytes | None] = {}
        self._backoff = Backoff(*QUESTION_PAUSES)
        self._ask_again_at = 0.0

    async def detect(self) -> EngineInfo:
        """From scratch, since the engine may have been started differently."""
        self._settled, self._backoff, self._ask_again_at = {}, Backoff(*QUESTION_PAUSES), 0.0
        return await self._ask()

    async def refresh(self, info: EngineInfo) -> EngineInfo:
        """Raises `DetectionError` only if a late answer shows that the engine cannot be used."""
        if not info.open_question or time.monotonic() < self._ask_again_at:
            return await refresh(self._client, self._url, info, self._engine)
        self._ask_again_at = time.monotonic() + self._backoff.next_delay()
        try:
            return await self._ask()
        except KeyRefused as failure:
            raise NoAnswer(str(failure)) from None

    async def _ask(self) -> EngineInfo:
        server = InfoClient(self._client, self._url)
        server.settled = self._settled
        return await _detect(server, self._engine, self._hints)


def trial_for(engine: Engine) -> any_role.Trial:
    """What checks a worker of any role. Raises `DetectionError` if the engine has none such."""
    trial: any_role.Trial | None = getattr(_DETECTORS.get(engine), "try_hand_off", None)
    if trial is None:
        raise DetectionError(
            f"--role any is for vLLM and TensorRT-LLM, which choose their role by the request: "
            f"this {engine} server keeps the role that it was started in"
        )
    return trial


async def _detect(server: InfoClient, engine: Engine | None, hints: Hints) -> EngineInfo:
    info = await _describe(server, engine, hints)
    if hints.any_role:
        info = await any_role.checked(server, info, trial_for(info.engine))
    return replace(info, open_question=server.open_question)


async def _describe(server: InfoClient, engine: Engine | None, hints: Hints) -> EngineInfo:
    try:
        card = await server.model_card()
    except NoAnswer:
        # A plain server that the user has named needs no list, and some never manage to give one.
        if "model" not in hints.overrides:
            raise
        if (engine := engine or await _recognize(server)) in _DETECTORS:
            raise
        return EngineInfo(engine, Role.AGGREGATED)
    engine = engine or _OWNERS.get(card.owned_by) or await _recognize_stranger(server, card, hints)
    info = EngineInfo(engine, Role.AGGREGATED, model=card.id, max_model_len=card.max_model_len)
    if engine in _DETECTORS:
        if not card.id and await server.body(MODELS) is not None:
            raise NoAnswer(f"{server.url}{MODELS} lists no model")
        info = await _DETECTORS[engine].describe(server, info, hints)
    return _with_names(info, await server.model_cards())


async def refresh(
    client: httpx.AsyncClient, url: str, info: EngineInfo, engine: Engine | None = None
) -> EngineInfo:
    """What was detected, brought up to date. If its engine or role differs, `detect` again."""
    server = InfoClient(client, url)
    try:
        if info.engine is sglang.ENGINE:
            info = await sglang.with_current_state(server, info)
        card, cards = await server.model_card(), await server.model_cards()
    except DetectionError as failure:  # Not even a refused key is a reason to give a worker up.
        raise NoAnswer(str(failure)) from None
    if not card.id:  # No server stops having a model, so this is no news.
        return info
    # SGLang lists new weights by their path, but goes on answering to the name that it had.
    if info.engine is not sglang.ENGINE and info.model not in (each.id for each in cards):
        info = replace(info, model=card.id, max_model_len=card.max_model_len or info.max_model_len)
    return _with_names(
        replace(info, engine=engine or _OWNERS.get(card.owned_by, info.engine)), cards
    )


def override(info: EngineInfo, overrides: Mapping[str, Any]) -> EngineInfo:
    """Replace fields with the user's values, and drop what those make untrue."""
    changes = dict(overrides)
    if model := changes.get("model"):
        # A name of the user's own hides the engine's. So does any name on a plain server, whose
        # list may be no more than the models that it has on disk.
        listed = (info.model, *info.aliases)
        keep = model in listed and info.engine in _DETECTORS
        changes["aliases"] = tuple(name for name in listed if keep and name != model)
    if "pairing" in changes:
        changes["kv_traits"] = {}
    return replace(info, **changes)


async def _recognize(server: InfoClient) -> Engine:
    for engine, module in _DETECTORS.items():
        if await module.recognize(server):
            return engine
    return _DEFAULT_ENGINE


async def _recognize_stranger(server: InfoClient, card: ModelCard, hints: Hints) -> Engine:
    """Our engines name themselves as the owner. Another server may fail on routes that it lacks."""
    try:
        return await _recognize(server)
    except NoAnswer as failure:
        if not card.owned_by or hints.any_role or hints.role in (Role.PREFILL, Role.DECODE):
            raise NoAnswer(f"{failure}; if it always does, pass --engine") from None
        server.open_question = str(failure)
        return _DEFAULT_ENGINE


def _with_names(info: EngineInfo, cards: list[ModelCard]) -> EngineInfo:
    others = {card.id: card for card in cards if card.id and card.id != info.model}
    return replace(
        info,
        aliases=tuple(name for name, card in others.items() if not card.is_adapter),
        adapters=tuple(name for name, card in others.items() if card.is_adapter),
    )
