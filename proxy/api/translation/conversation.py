"""Builds a chat's messages, in the one form that every engine and nearly every template takes.

Both APIs come through here, so one conversation gives one prompt. A message depends only on what
came before it, so the next turn's request begins with the same bytes, and is tokenized from there.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from msgspec import Raw, Struct

from proxy.api.billing import text_without_billing_line
from proxy.api.translation.values import EMPTY, joined
from proxy.protocol.errors import bad_field
from proxy.protocol.fields import raw


class Image(Struct, gc=False, omit_defaults=True):
    url: Raw
    detail: str | None = None


Content: TypeAlias = list[Raw | Image]  # Texts and images.


class _Function(Struct, gc=False):
    name: str
    arguments: Raw


class _Call(Struct, gc=False):
    id: str
    type: str
    function: _Function


class _Message(Struct, gc=False, omit_defaults=True):
    role: str
    content: Raw | list[dict[str, object]]
    tool_call_id: str | None = None
    # Engines, their releases and templates differ in which of these two they read.
    reasoning_content: Raw | None = None
    reasoning: Raw | None = None
    tool_calls: list[_Call] | None = None


class Conversation:
    def __init__(self, shows_late_system: Callable[[], bool]) -> None:
        """`shows_late_system` says whether the template takes a system message in mid-chat."""
        self._shows_late_system = shows_late_system
        self._late_system_role = ""  # Until one comes.
        self._instructions: list[list[Raw]] = []  # The system messages before any other.
        self._messages: list[_Message] = []
        # The assistant's turn, until another role speaks.
        self._thoughts: list[Raw] = []
        self._said: list[Raw] = []
        self._calls: list[_Call] = []
        self._said_later: list[Raw] = []  # After a call.
        self._shown: Content = []  # The images of the latest tool results.
        self.has_images = False

    def system(self, texts: list[Raw]) -> None:
        self._end_turn()
        if not self._messages:
            if texts and not self._instructions:
                first = text_without_billing_line(texts[0])
                texts = texts[1:] if first == EMPTY else [first, *texts[1:]]
            if texts:
                self._instructions.append(texts)
        elif texts:
            if not self._late_system_role:
                self._late_system_role = "system" if self._shows_late_system() else "user"
            self._show_images()
            self._messages.append(_Message(self._late_system_role, self._parts(texts)))

    def user(self, content: Content) -> None:
        self._end_turn()
        if self._shown:
            content, self._shown = self._shown + content, []
        self._messages.append(_Message("user", self._parts(content)))

    def result(self, call_id: str, content: Content) -> None:
        """A tool's message holds only text, so images follow the results as the user's."""
        self._end_turn()
        if len(content) != 1 or type(content[0]) is Image:
            self._shown += [part for part in content if type(part) is Image]
            content = [part for part in content if type(part) is Raw]
        self._messages.append(_Message("tool", self._parts(content), call_id))

    def reasoning(self, text: Raw) -> None:
        self._thoughts.append(text)

    def assistant(self, text: Raw) -> None:
        (self._said_later if self._calls else self._said).append(text)

    def call(self, call_id: str, name: str, arguments: Raw) -> None:
        self._calls.append(_Call(call_id, "function", _Function(name, arguments)))

    def next_message(self) -> None:
        """What the assistant says next is another message, unless calls still await results."""
        if self._said and not self._calls:
            self._end_turn()

    def take_prefill(self, name: str) -> bool:
        """Whether it ends with the start of the answer. An empty one counts for nothing."""
        self._said = [text for text in self._said if text != EMPTY]
        if self._calls or (self._thoughts and not self._said):
            raise bad_field(name, "ends with the assistant's turn, which must then end in text")
        return bool(self._said)

    def encoded(self, name: str) -> Raw:
        """The chat's `messages`. `name` is the field that they came from."""
        self._end_turn()
        self._show_images()
        first = [_Message("system", self._system_content())] if self._instructions else []
        if not (first or self._messages):
            raise bad_field(name, "must have at least one message")
        return raw(first + self._messages)

    def _system_content(self) -> Raw | list[dict[str, object]]:
        """Many templates take only one system message, so several become its paragraphs."""
        if len(self._instructions) == 1:
            return self._parts(self._instructions[0])
        pieces: list[Raw | bytes] = []
        for texts in self._instructions:
            for index, text in enumerate(texts):
                pieces += (rb"\n" if index else rb"\n\n", text)
        return joined(*pieces[1:])

    def _end_turn(self) -> None:
        """Make one message of all that the assistant has thought, said and called."""
        said, thoughts, calls = self._said, self._thoughts, self._calls
        if not (said or thoughts or calls):
            return
        self._show_images()
        if self._said_later:  # The model wrote one text, with its calls inside.
            said[-1:], self._said_later = [joined(*said[-1:], *self._said_later)], []
        thought = (joined(*thoughts) if len(thoughts) > 1 else thoughts[0]) if thoughts else None
        self._messages.append(
            _Message("assistant", self._parts(said), None, thought, thought, calls or None)
        )
        self._said, self._thoughts, self._calls = [], [], []

    def _show_images(self) -> None:
        if self._shown:
            self._messages.append(_Message("user", self._parts(self._shown)))
            self._shown = []

    def _parts(self, content: Sequence[Raw | Image]) -> Raw | list[dict[str, object]]:
        """Several parts stay apart, for the engine to join as it would in a chat."""
        if len(content) == 1 and type(only := content[0]) is Raw:
            return only
        return [self._part(each) for each in content] or EMPTY

    def _part(self, part: Raw | Image) -> dict[str, object]:
        if isinstance(part, Raw):
            return {"type": "text", "text": part}
        self.has_images = True
        return {"type": "image_url", "image_url": part}
