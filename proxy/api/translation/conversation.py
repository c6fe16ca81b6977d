"""Builds a chat's messages, in the one form that every engine and nearly every template takes.

Both APIs come through here, so one conversation gives one prompt. A message depends only on what
came before it, so the next turn's request begins with the same bytes, and is tokenized from there.
"""

from collections.abc import Sequence
from typing import TypeAlias

from msgspec import Raw, Struct

from proxy.api.billing import text_without_billing_line
from proxy.prompts import ChatTokenizer
from proxy.protocol.errors import bad_field
from proxy.protocol.fields import encode, raw


class Image(Struct, gc=False, omit_defaults=True):
    url: str
    detail: str | None = None


Content: TypeAlias = list[str | Image]
_ChatContent: TypeAlias = str | list[dict[str, object]]


class _Function(Struct, gc=False):
    name: str
    arguments: str


class _Call(Struct, gc=False):
    id: str
    type: str
    function: _Function


class _Message(Struct, gc=False, omit_defaults=True):
    role: str
    content: _ChatContent
    tool_call_id: str | None = None
    # Engines, their releases and templates differ in which of these two they read.
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None


class Conversation:
    def __init__(self, tokenizer: ChatTokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._instructions: list[list[str]] = []  # The system messages before any other.
        self._messages: list[_Message | Raw] = []  # The first may stand for several.
        # The assistant's turn, until another role speaks.
        self._thoughts: list[str] = []
        self._said: list[str] = []
        self._calls: list[_Call] = []
        self._shown: Content = []  # The images of the latest tool results.
        self.has_images = False
        self.opening_systems = 0  # How often `system` was called before any other message.

    @property
    def shows_late_system(self) -> bool:
        return self._tokenizer is None or self._tokenizer.shows_late_system

    def begin_with(self, messages: Raw, has_images: bool) -> None:
        """Take over what `settled` gave for an earlier request."""
        self._messages, self.has_images = [messages], has_images

    def settled(self) -> Raw | None:
        """The messages after the instructions, unless a later one could still change them."""
        if self._said or self._thoughts or self._calls or self._shown or not self._messages:
            return None
        self._messages = [messages := Raw(memoryview(encode(self._messages))[1:-1])]
        return messages

    def system(self, texts: list[str]) -> None:
        self._end_turn()
        if not self._messages:
            self.opening_systems += 1
            if texts and not self._instructions:
                first = text_without_billing_line(texts[0])
                texts = [first, *texts[1:]] if first else texts[1:]
            if texts:
                self._instructions.append(texts)
        elif texts:
            self._show_images()
            role = "system" if self.shows_late_system else "user"
            self._messages.append(_Message(role, self._parts(texts)))

    def user(self, content: Content) -> None:
        self._end_turn()
        if self._shown:
            content, self._shown = self._shown + content, []
        self._messages.append(_Message("user", self._parts(content)))

    def result(self, call_id: str, content: str | Content) -> None:
        """A tool's message holds only text, so images follow the results as the user's."""
        self._end_turn()
        if isinstance(content, str):
            self._messages.append(_Message("tool", content, call_id))
        else:
            self._shown += [part for part in content if isinstance(part, Image)]
            texts = [part for part in content if isinstance(part, str)]
            self._messages.append(_Message("tool", self._parts(texts), call_id))

    def reasoning(self, text: str) -> None:
        self._thoughts.append(text)

    def assistant(self, text: str) -> None:
        """A chat has one text, so words from before and after a call must not run together."""
        if self._calls and self._said and len((self._said[-1][-1:] + text[:1]).strip()) == 2:
            self._said.append("\n\n")
        self._said.append(text)

    def call(self, call_id: str, name: str, arguments: str) -> None:
        self._calls.append(_Call(call_id, "function", _Function(name, arguments)))

    def next_message(self) -> None:
        """What the assistant says next is another message, unless calls still await results."""
        if self._said and not self._calls:
            self._end_turn()

    def take_prefill(self, name: str) -> bool:
        """Whether it ends with the start of the answer. An empty one counts for nothing."""
        self._said = list(filter(None, self._said))
        if self._calls or (self._thoughts and not self._said):
            raise bad_field(name, "ends with the assistant's turn, which must then end in text")
        return bool(self._said)

    def take_messages(self, name: str) -> Raw:
        """The chat's `messages`, which it then forgets. `name` is the client's field for them."""
        self._end_turn()
        self._show_images()
        first = [_Message("system", self._system_content())] if self._instructions else []
        messages, self._instructions, self._messages = first + self._messages, [], []
        if not messages:
            raise bad_field(name, "must have at least one message")
        return raw(messages)

    def _system_content(self) -> _ChatContent:
        """Many templates take only one system message, so several become its paragraphs."""
        if len(self._instructions) == 1:
            return self._parts(self._instructions[0])
        return "\n\n".join(map("\n".join, self._instructions))

    def _end_turn(self) -> None:
        """Make one message of the assistant's turn. A model writes one text, around its calls."""
        said, thoughts, calls = self._said, self._thoughts, self._calls
        if not (said or thoughts or calls):
            return
        if self._shown:
            self._show_images()
        thought = "".join(thoughts) or None
        self._messages.append(
            _Message("assistant", "".join(said), None, thought, thought, calls or None)
        )
        self._said, self._thoughts, self._calls = [], [], []

    def _show_images(self) -> None:
        if self._shown:
            self._messages.append(_Message("user", self._parts(self._shown)))
            self._shown = []

    def _parts(self, content: Sequence[str | Image]) -> _ChatContent:
        """Several parts stay apart, for the engine to join as it would in a chat."""
        if len(content) == 1 and isinstance(only := content[0], str):
            return only
        return [self._part(each) for each in content] or ""

    def _part(self, part: str | Image) -> dict[str, object]:
        if isinstance(part, str):
            return {"type": "text", "text": part}
        self.has_images = True
        return {"type": "image_url", "image_url": part}
