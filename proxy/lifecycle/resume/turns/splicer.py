"""Makes a continuation's chunks part of the client's stream."""

from collections.abc import Iterator
from copy import copy, deepcopy

from proxy.engines.openai_transcript import OpenAiTranscript
from proxy.lifecycle.resume import translation
from proxy.lifecycle.resume.breaks import Break
from proxy.lifecycle.resume.safety import WentAstray
from proxy.lifecycle.resume.stops import stops_in
from proxy.lifecycle.resume.turns.seams import (
    Join,
    Replay,
    Seam,
    SplitStops,
    TokenCount,
    check_json,
)
from proxy.lifecycle.resume.turns.turn import REASONING, TEXT, Piece, Turn, pieces_of
from proxy.lifecycle.resume.turns.ways import Plan, Way
from proxy.protocol.chunks import MALFORMED, Json, envelope_of
from proxy.protocol.fields import Fields, encode, given, parse_answer, read
from proxy.protocol.sse import data_of
from proxy.request import Sequence

DECODED_BYTES_PER_BYTE = 6  # Of a chunk.


class ClientStream:
    """What the client has been sent, by all attempts together, and in what shape."""

    def __init__(self, fields: Fields, first: Break, opening: Json) -> None:
        """`opening` is the first chunk of the first attempt."""
        transcript = first.transcript
        self.turn = Turn(transcript.marked_pieces)
        for choice in _choices_in(first.sent_calls):
            self.turn.add(choice)
        self.tokens: TokenCount | None = None
        self._wants_logprobs = given(fields, "logprobs")
        if self._wants_logprobs or given(fields, "return_token_ids"):
            held = sum(map(TokenCount.of, _choices_in(first.held_calls)))
            self.tokens = TokenCount(transcript.shown_tokens - held)
        self._envelope = envelope_of(opening)
        self._reasoning_names = transcript.reasoning_names
        # Only a first chunk that had a call can have been held back.
        has_call = any(c.get("delta", {}).get("tool_calls") for c in opening.get("choices") or ())
        self._has_role = bool(first.sent_calls) or not has_call

    def tidy(self, choice: Json) -> bool:
        """Take out what only the proxy has asked for, and a second role. False if that was all."""
        choice.pop("prompt_token_ids", None)
        first = next(pieces_of(choice), None)
        if first and first.channel == REASONING and self._reasoning_names:
            first.rename(self._reasoning_names)  # Another engine may have another name for it.
        if choice.get("logprobs") and not self._wants_logprobs:
            choice["logprobs"] = None
        if not (self._has_role and (choice.get("delta") or {}).pop("role", None)):
            return True
        return bool(first or choice.get("finish_reason"))

    def add(self, chunk: Json) -> bytes:
        """Gives the data of the event, which must then be sent."""
        for choice in chunk.get("choices") or ():
            self.turn.add(choice)
            self._has_role = True
            if self.tokens is not None:
                self.tokens.sent += TokenCount.of(choice)
        return encode(chunk | self._envelope)


class Splicer:
    """For one continuation. Its chunks pass a seam, and some wait for a check of several."""

    def __init__(
        self, sequence: Sequence, client: ClientStream, plan: Plan, transcript: OpenAiTranscript
    ) -> None:
        self._sequence = sequence
        self._client = client
        self._plan = plan
        self._transcript = transcript
        self._pieces_before = client.turn.pieces
        self._seam: Seam
        self._stops: SplitStops | None = None
        if plan.way is Way.REPLAY:
            self._seam = Replay(client.turn)
        else:
            validated = plan.drops_format
            self._seam = Join(plan.channel, transcript, plan.prompt_ids, is_validated=validated)
            if stops := stops_in(sequence.fields):
                self._stops = SplitStops(stops, client.turn)
        if client.tokens is not None:
            client.tokens.to_skip = client.tokens.sent - len(plan.ids)
        self._awaits_json = plan.drops_format  # It is validated as a whole, once it has ended.
        self._unchecked: list[Json] = []
        self._unchecked_bytes = 0

    @property
    def has_sent_output(self) -> bool:
        return self._client.turn.pieces > self._pieces_before

    def splice(self, data: bytes) -> list[bytes]:
        chunk = parse_answer(data)
        choices = chunk.get("choices") or []
        if not all(map(self._fit, choices)):
            return []
        chunk.pop("prompt_token_ids", None)
        if chunk.get("usage") and self._plan.way is not Way.REPLAY:
            chunk["usage"] = self._usage_of_whole_turn(chunk["usage"])
        if self._awaits_json:
            is_due = any(choice.get("finish_reason") for choice in choices)
        elif self._stops is not None:
            is_due = any(map(self._stops.has_enough, choices))
        else:
            return [self._client.add(chunk)]
        self._sequence.request.account.hold(size := DECODED_BYTES_PER_BYTE * len(data))
        self._unchecked_bytes += size
        self._unchecked.append(chunk)
        return self._checked() if is_due else []

    def conclude(self) -> list[bytes]:
        """A stream may end with `[DONE]` alone, and then these checks are still to do."""
        self._seam.close()
        return self._checked() if self._unchecked else []

    def take_unchecked(self) -> list[Json]:
        self._sequence.request.account.free(self._unchecked_bytes)
        chunks, self._unchecked, self._unchecked_bytes = self._unchecked, [], 0
        return chunks

    def without_unchecked(self) -> "Splicer":
        twin = copy(self)
        twin._unchecked, twin._unchecked_bytes = [], 0
        return twin

    def would_take(self, first_call: bytes) -> bool:
        """Try the checks that are left on a call's first event, without changing anything."""
        if self._awaits_json:
            return False
        seam = deepcopy(self._seam, {id(self._transcript): self._transcript})
        try:
            for choice in _choices_in([first_call]):
                seam.fit(choice)
            seam.close()
            if self._stops is not None:
                self._stops.check(_pieces_in(self._unchecked))
        except (WentAstray, *MALFORMED):
            return False
        return True

    def _fit(self, choice: Json) -> bool:
        """Whether anything is left of the choice for the client."""
        client = self._client
        if client.tokens is not None:
            client.tokens.skip(choice)
        has_tokens = client.tokens is not None and TokenCount.of(choice) > 0
        return (self._seam.fit(choice) or has_tokens) and (client.tidy(choice) or has_tokens)

    def _usage_of_whole_turn(self, usage: Json) -> Json:
        plan = self._plan
        usage = translation.corrected_usage(usage, len(plan.ids))
        has_ended = plan.channel != REASONING
        translation.correct_reasoning_usage(usage, plan.reasoning_tokens, has_ended=has_ended)
        return usage

    def _checked(self) -> list[bytes]:
        chunks = self.take_unchecked()
        added = _pieces_in(chunks)
        if self._stops is not None:
            self._stops.check(added)
        if self._awaits_json:
            rest = "".join(piece.text for piece in added if piece.channel == TEXT)
            response_format = read(self._sequence.fields, "response_format", dict) or {}
            check_json(self._client.turn.text_of(TEXT) + rest, response_format)
        self._stops, self._awaits_json = None, False
        return list(map(self._client.add, chunks))


def _pieces_in(chunks: list[Json]) -> list[Piece]:
    return [p for chunk in chunks for c in chunk.get("choices") or () for p in pieces_of(c)]


def _choices_in(events: list[bytes]) -> Iterator[Json]:
    for event in events:
        yield from parse_answer(data_of(event)).get("choices") or ()
