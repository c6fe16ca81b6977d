"""The seam between a stream's relay and whatever resumes it."""

from typing import Protocol

import msgspec
from msgspec import Raw, Struct

from proxy.engines.openai_transcript import OpenAiTranscript
from proxy.lifecycle.states import StreamState
from proxy.protocol.chunks import Json
from proxy.request import Continues, Sequence, Timeline


class Break(Struct):
    """How far an attempt had got when it failed."""

    transcript: OpenAiTranscript
    state: StreamState
    # The events from the first tool call on. The client has all of them or none.
    sent_calls: list[bytes]
    held_calls: list[bytes]
    prompt_ids: Raw | None  # If the hand-off revealed them.

    def opening(self) -> tuple[Json, list[int] | None]:
        """The first chunk, and the prompt's token ids if the engine has told them anywhere."""
        first, told = self.transcript.first_chunk()
        return first, msgspec.json.decode(self.prompt_ids) if self.prompt_ids else told


class Resumption(Continues, Protocol):
    """What is known of a stream that has broken at least once. Events are given as their data."""

    @property
    def stopped(self) -> bool:
        """Whether a stop string has ended the answer, which the worker does not know."""

    async def after(self, broken: Break) -> tuple[Sequence | None, list[bytes]]:
        """Take in a failed attempt. Gives what is left to generate, and events to send at once."""

    def fork(self, timeline: Timeline, more_resumes: int) -> "Resumption":
        """A copy that can go on without changing this one, which may yet be needed."""

    def discard(self) -> None:
        """Free what it has charged to the request, which goes on without it."""

    def follow(self, transcript: OpenAiTranscript) -> None:
        """A continuation's stream begins. Its transcript sees each event before `splice` does."""

    def splice(self, data: bytes) -> list[bytes]:
        """The client's events for one of the continuation's."""

    def conclude(self, transcript: OpenAiTranscript, state: StreamState) -> list[bytes]:
        """The events that the last worker still owed after its last token."""
