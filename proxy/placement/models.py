"""The models that a cluster serves, by the names that clients use."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field

from proxy.placement.count_check import CountCheck
from proxy.prompts import ChatTokenizer
from proxy.routing.errors import NotReady, UnknownModel
from proxy.routing.router import ANY_MODEL

# While a model's workers restart, its clients must get a 503 and not another model's answers.
ABSENCE_REMEMBERED = 600.0


@dataclass(slots=True, eq=False)
class Model:
    """A model's name and tokenizer. The object stays valid while its workers come and go."""

    name: str
    tokenizer: ChatTokenizer | None = None  # None until it has loaded, or if there is none.
    tokenizer_name: str = ""
    tokenizer_error: str | None = None
    tokenizer_is_loading: bool = False  # True during the first try, which is worth waiting for.
    count_check: CountCheck = field(default_factory=CountCheck)

    def needs_engine_to_tokenize(self, *, is_chat: bool) -> bool:
        """Whether our tokens for such a prompt would be missing, or in doubt."""
        if self.tokenizer is None:
            return not self.tokenizer_is_loading
        if is_chat and self.tokenizer.template_error:
            return True
        return self.count_check.doubts(is_chat=is_chat)


class ServedModels:
    """Resolves the names that clients give."""

    def __init__(self) -> None:
        self.by_name: dict[str, Model] = {}
        self._absent: dict[str, tuple[Model, float]] = {}  # With the time to forget each.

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

    def update(self, names: Collection[str]) -> None:
        now = time.monotonic()
        self._absent = {name: entry for name, entry in self._absent.items() if now < entry[1]}
        for name in self.by_name.keys() - names:
            self._absent[name] = self.by_name.pop(name), now + ABSENCE_REMEMBERED
        for name in names:
            if name not in self.by_name:
                self.by_name[name] = self._absent.pop(name, (Model(name), now))[0]
