"""What a replica keeps for each model that the cluster serves."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field

from controlplane.workers import Worker
from proxy.placement.count_check import CountCheck
from proxy.prompts import ChatTokenizer
from proxy.routing.catalog import ANY_MODEL

ABSENCE_REMEMBERED = 600.0  # A model keeps its tokenizer for as long as its workers may restart.


@dataclass(frozen=True, slots=True)
class FailureRun:
    """Requests in a row that workers have failed, with the last one's fault."""

    count: int
    worker_id: str
    fault: str  # It completes the sentence "The ...".
    ended: float


@dataclass(slots=True, eq=False)
class Model:
    """A model's name and tokenizer. The object stays valid while its workers come and go."""

    name: str
    tokenizer: ChatTokenizer | None = None  # None until it has loaded, or if there is none.
    tokenizer_name: str = ""
    tokenizer_error: str | None = None
    tokenizer_is_loading: bool = False  # True during the first try, which is worth waiting for.
    tokenizer_is_given: bool = False  # By the operator, for all of its workers.
    # By name: the one in use, and the one before it for the streams that outlast a rollout.
    loaded_tokenizers: dict[str, ChatTokenizer] = field(default_factory=dict)
    count_check: CountCheck = field(default_factory=CountCheck)
    failures: FailureRun | None = None  # Unless the last request to end was answered.

    def use_tokenizer(self, tokenizer: ChatTokenizer) -> None:
        """`tokenizer_name` has loaded."""
        last = dict(list(self.loaded_tokenizers.items())[-1:])
        last.pop(self.tokenizer_name, None)
        # Routing never reads with these, so they keep no chats alive.
        self.loaded_tokenizers = last | {self.tokenizer_name: tokenizer.with_empty_cache()}
        self.tokenizer, self.count_check = tokenizer, CountCheck()
        self.tokenizer_error, self.tokenizer_is_loading = None, False

    def tokenizer_of(self, worker: Worker) -> ChatTokenizer | None:
        """The one that stands for this worker's, if it has been loaded."""
        if self.tokenizer_is_given or worker.tokenizer is None:
            return self.tokenizer
        return self.loaded_tokenizers.get(worker.tokenizer)

    def needs_engine_to_tokenize(self, *, is_chat: bool) -> bool:
        """Whether our tokens for such a prompt would be missing, or in doubt."""
        if self.tokenizer is None:
            return not self.tokenizer_is_loading
        if is_chat and self.tokenizer.template_error:
            return True
        return self.count_check.doubts(is_chat=is_chat)

    def note_failure(self, worker_id: str, fault: str) -> None:
        count = self.failures.count + 1 if self.failures else 1
        self.failures = FailureRun(count, worker_id, fault, time.monotonic())


class ServedModels:
    def __init__(self) -> None:
        self.by_name: dict[str, Model] = {}
        self._absent: dict[str, tuple[Model, float]] = {}  # With the time to forget each.

    @property
    def names(self) -> list[str]:
        return sorted(self.by_name.keys() - {ANY_MODEL})

    def named(self, name: str) -> Model:
        """Also one that has no workers, so that its refusals are counted under its name."""
        if name in self._absent:
            return self._absent[name][0]
        return self.by_name.get(name) or Model(name)

    def update(self, names: Collection[str]) -> None:
        now = time.monotonic()
        self._absent = {name: entry for name, entry in self._absent.items() if now < entry[1]}
        for name in self.by_name.keys() - names:
            self._absent[name] = self.by_name.pop(name), now + ABSENCE_REMEMBERED
        for name in names:
            if name not in self.by_name:
                self.by_name[name] = self._absent.pop(name, (Model(name), now))[0]
