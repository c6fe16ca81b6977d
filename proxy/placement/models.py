"""The models that a cluster serves, by the names that clients use, and their tokenizers."""

import asyncio
import atexit
import logging
import threading
import time
from collections.abc import Collection, Mapping
from concurrent.futures import Future
from dataclasses import dataclass

from controlplane.backoff import Backoff
from proxy.prompts import ChatTokenizer, TokenizerUnavailable, load_tokenizer
from proxy.routing.errors import NotReady, UnknownModel
from proxy.routing.router import ANY_MODEL

log = logging.getLogger(__name__)

# While a model's workers restart, its clients must get a 503 and not another model's answers.
ABSENCE_REMEMBERED = 600.0
FIRST_RETRY = 10.0  # The hub may have had a bad moment, or a volume may be mounted late.
LAST_RETRY = 3600.0  # Many a served name is an alias that will never have a tokenizer.
EXIT_PATIENCE = 2.0  # Enough for imports and compiling. A longer download is safe to abandon.

_THREAD_NAME = "load-tokenizer"


@dataclass(slots=True, eq=False)
class Model:
    """A model's name and tokenizer. The object stays valid while its workers come and go."""

    name: str
    tokenizer: ChatTokenizer | None = None  # None until it has loaded, or if there is none.
    tokenizer_name: str = ""
    tokenizer_error: str | None = None
    tokenizer_is_loading: bool = False  # True during the first try, which is worth waiting for.


class ServedModels:
    """Resolves the names that clients give, and loads each model's tokenizer in the background."""

    def __init__(self, cache_bytes: int) -> None:
        """The models' tokenizers share `cache_bytes` for the chats that they remember."""
        self._cache_bytes = cache_bytes
        self.by_name: dict[str, Model] = {}
        self._absent: dict[str, tuple[Model, float]] = {}  # With the time to forget each.
        self._loading: dict[Model, asyncio.Task[None]] = {}

    @property
    def names(self) -> list[str]:
        return sorted(self.by_name.keys() - {ANY_MODEL})

    def resolve(self, name: str | None) -> Model:
        if model := self.by_name.get(name or ANY_MODEL):
            return model
        if name in self._absent and time.monotonic() < self._absent[name][1]:
            return self._absent[name][0]
        names = self.names
        if len(names) == 1:
            return self.by_name[names[0]]
        if ANY_MODEL in self.by_name:
            return self.by_name[ANY_MODEL]
        raise UnknownModel(names) if names else NotReady("no worker has joined")

    def update(self, names: Collection[str], tokenizers: Mapping[str, str]) -> None:
        """Serve the models `names`. `tokenizers` gives the tokenizer to load for some of them."""
        now = time.monotonic()
        self._absent = {name: entry for name, entry in self._absent.items() if now < entry[1]}
        for name in self.by_name.keys() - names:
            model = self.by_name.pop(name)
            self._absent[name] = model, now + ABSENCE_REMEMBERED
            if self._stop_loading(model):
                model.tokenizer_name = ""
        for name in names:
            if name not in self.by_name:
                self.by_name[name] = self._absent.pop(name, (Model(name), now))[0]
        for name, tokenizer_name in tokenizers.items():
            model = self.by_name[name]
            if tokenizer_name != model.tokenizer_name:
                self._stop_loading(model)
                model.tokenizer_name = tokenizer_name
                model.tokenizer_is_loading = model.tokenizer is None
                self._loading[model] = asyncio.create_task(self._load(model))

    def close(self) -> None:
        for model in list(self._loading):
            self._stop_loading(model)

    def _share_cache(self) -> None:
        tokenizers = [model.tokenizer for model in self.by_name.values() if model.tokenizer]
        for tokenizer in tokenizers:
            tokenizer.limit_cache(self._cache_bytes // len(tokenizers))

    def _stop_loading(self, model: Model) -> bool:
        task = self._loading.pop(model, None)
        return task is not None and task.cancel()

    async def _load(self, model: Model) -> None:
        backoff = Backoff(FIRST_RETRY, LAST_RETRY)
        while True:
            try:
                model.tokenizer = await _load_in_thread(model.tokenizer_name)
            except TokenizerUnavailable as error:
                if model.tokenizer_error is None:
                    log.warning("Matching prompts by their text for now: %s", error)
                model.tokenizer_error, model.tokenizer_is_loading = str(error), False
                await asyncio.sleep(backoff.next_delay())
            else:
                model.tokenizer_error, model.tokenizer_is_loading = None, False
                self._share_cache()
                log.info("Loaded the tokenizer %r", model.tokenizer_name)
                return


async def _load_in_thread(name: str) -> ChatTokenizer:
    """Load in a daemon thread, because an executor would delay the exit until a download ends."""
    loaded: Future[ChatTokenizer] = Future()
    loaded.set_running_or_notify_cancel()

    def load() -> None:
        try:
            loaded.set_result(load_tokenizer(name))
        except TokenizerUnavailable as error:
            loaded.set_exception(error)

    threading.Thread(target=load, name=_THREAD_NAME, daemon=True).start()
    return await asyncio.wrap_future(loaded)


@atexit.register
def _let_loading_end() -> None:
    """Native code that is still running when the interpreter shuts down can crash the process."""
    deadline = time.monotonic() + EXIT_PATIENCE
    for thread in threading.enumerate():
        if thread.name == _THREAD_NAME:
            thread.join(max(0.0, deadline - time.monotonic()))
