"""Loads each served model's tokenizer in the background, and has it render as the workers do."""

import asyncio
import atexit
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future

from controlplane.backoff import Backoff
from controlplane.workers import Worker
from proxy.placement.count_check import CountCheck
from proxy.placement.models import Model
from proxy.prompts import ChatStyle, ChatTokenizer, TokenizerUnavailable, load_tokenizer

log = logging.getLogger(__name__)

FIRST_RETRY = 10.0  # The hub may have had a bad moment, or a volume may be mounted late.
LAST_RETRY = 3600.0  # Many a served name is an alias that will never have a tokenizer.
EXIT_PATIENCE = 2.0  # Enough for imports and compiling. A longer download is safe to abandon.

_THREAD_NAME = "load-tokenizer"


class Tokenizers:
    def __init__(
        self,
        cache_bytes: int,
        name_for_all: str | None,
        workers_of: Callable[[Model], list[Worker]],
    ) -> None:
        """The tokenizers share `cache_bytes` for the chats that they remember."""
        self._cache_bytes = cache_bytes
        self._name_for_all = name_for_all
        self._workers_of = workers_of
        self._mixed: set[Model] = set()  # Their workers have several styles, as in a rollout.
        self._rolling: set[Model] = set()  # Their workers name several tokenizers.
        self._served: list[Model] = []
        self._loading: dict[Model, asyncio.Task[None]] = {}

    def update(self, served: Iterable[Model], changed: Mapping[Model, list[Worker]]) -> None:
        """`served` are the models that have workers, and `changed` their new or altered ones."""
        self._served = list(served)
        for model in self._loading.keys() - self._served:
            if self._stop_loading(model):
                model.tokenizer_name = ""
        for model in self._served:
            self._choose(model, changed.get(model, []))
        for model, workers in changed.items():
            if model.tokenizer and any(ChatStyle.of(w) != model.tokenizer.style for w in workers):
                self._mixed.add(model)
        self._mixed.intersection_update(self._served)
        self._rolling.intersection_update(self._served)
        for model in list(self._mixed):
            self._restyle(model)

    def close(self) -> None:
        for model in list(self._loading):
            self._stop_loading(model)

    def _choose(self, model: Model, changed: list[Worker]) -> None:
        """A tokenizer that has loaded is kept until a rollout has left only workers of another."""
        if any(worker.tokenizer != model.tokenizer_name for worker in changed):
            self._rolling.add(model)
        if model not in self._rolling:
            return
        named = [w.tokenizer for w in self._workers_of(model) if w.tokenizer]
        if len({*named}) <= 1:
            self._rolling.discard(model)
        name = named[-1] if named else model.tokenizer_name or model.name
        if model.tokenizer is not None and model.tokenizer_name in named:
            name = model.tokenizer_name
        if (name := self._name_for_all or name) and name != model.tokenizer_name:
            self._stop_loading(model)
            model.tokenizer_name, model.tokenizer_is_given = name, bool(self._name_for_all)
            model.tokenizer_is_loading = model.tokenizer is None
            self._loading[model] = asyncio.create_task(self._load(model))

    def _restyle(self, model: Model) -> None:
        """Render chats as most of the model's workers do. A tie changes nothing."""
        styles = Counter(map(ChatStyle.of, self._workers_of(model)))
        if len(styles) > 1:
            self._mixed.add(model)
        else:
            self._mixed.discard(model)
        tokenizer = model.tokenizer
        if tokenizer and styles[tokenizer.style] < max(styles.values(), default=0):
            model.tokenizer = tokenizer.with_style(styles.most_common(1)[0][0])
            model.count_check = CountCheck()
            self._share_cache()

    def _share_cache(self) -> None:
        tokenizers = [model.tokenizer for model in self._served if model.tokenizer]
        for tokenizer in tokenizers:
            tokenizer.limit_cache(self._cache_bytes // len(tokenizers))

    def _stop_loading(self, model: Model) -> bool:
        task = self._loading.pop(model, None)
        return task is not None and task.cancel()

    async def _load(self, model: Model) -> None:
        backoff = Backoff(FIRST_RETRY, LAST_RETRY)
        while True:
            try:
                model.use_tokenizer(await _load_in_thread(model.tokenizer_name))
            except TokenizerUnavailable as error:
                if model.tokenizer_error is None:
                    log.warning("Matching prompts by their text for now: %s", error)
                model.tokenizer_error, model.tokenizer_is_loading = str(error), False
                await asyncio.sleep(backoff.next_delay())
            else:
                self._share_cache()
                self._restyle(model)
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
