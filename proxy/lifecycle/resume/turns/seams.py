"""Checks that a new worker's stream fits what the client has, and trims it to fit.

Each seam is shown the new stream's choices, and edits them in place. It raises `WentAstray` before
the client has seen anything of a stream that does not fit.
"""

import re
from array import array
from collections import Counter
from typing import Protocol

import jsonschema_rs
import msgspec

from proxy.engines.openai_transcript import OpenAiTranscript
from proxy.lifecycle.resume.safety import WentAstray
from proxy.lifecycle.resume.turns.turn import TAG, TEXT, Channel, Piece, Turn, pieces_of, tag_at
from proxy.protocol.chunks import MALFORMED, Json

_IS_ONLY_TAGS = re.compile(rf"(?:{TAG}\s*){{0,4}}").fullmatch


class Seam(Protocol):
    def fit(self, choice: Json) -> bool:
        """Whether anything is left of the choice for the client."""

    def close(self) -> None:
        """The stream has ended."""


class Replay:
    """For a turn that is generated again. It skips what the client has, as long as that matches."""

    def __init__(self, sent: Turn) -> None:
        self._owed = {channel: text for channel, text in sent.texts().items() if text}
        self._matched: Counter[Channel] = Counter()
        self._call_names = dict(sent.call_names)
        self._unseen_calls = set(sent.call_names)
        self._text_before_calls = len(sent.text_before_calls)

    def fit(self, choice: Json) -> bool:
        was_behind = self._is_behind
        is_new = [self._skip(piece) for piece in pieces_of(choice)]
        for call in (choice.get("delta") or {}).get("tool_calls") or ():
            if (call.get("index") or 0) in self._call_names:  # It keeps the id that it has.
                call.pop("id", None)
                call.pop("type", None)
        if choice.get("finish_reason"):
            self.close()
            return True
        return any(is_new) or not was_behind

    def close(self) -> None:
        if self._is_behind:
            raise _differs()

    @property
    def _is_behind(self) -> bool:
        return bool(self._owed or self._unseen_calls)

    def _skip(self, piece: Piece) -> bool:
        """Take out what the client has, and say whether there is more."""
        channel, text = piece.channel, self._forgive_space(piece)
        known = self._call_names.get(channel)
        if known and (piece.holder.pop("name", None) or known) != known:
            raise _differs()
        self._unseen_calls.discard(channel)
        if owed := self._owed.get(channel):
            start = self._matched[channel]
            repeated = owed[start : start + len(text)]
            if not text.startswith(repeated):
                raise _differs()
            self._matched[channel] = start + len(repeated)
            if self._matched[channel] == len(owed):
                del self._owed[channel]
            piece.replace_with(text := text[len(repeated) :])
        is_new = bool(text or (isinstance(channel, int) and not known and piece.holder.get("name")))
        if is_new and self._is_behind:
            raise _differs()
        return is_new

    def _forgive_space(self, piece: Piece) -> str:
        """SGLang drops the line break before a call if both come in one step, which is by chance.

        So either stream may lack it. This gives the piece's text, without any that is too much.
        """
        owed, matched = self._owed.get(TEXT, ""), self._matched[TEXT]
        if isinstance(piece.channel, int) and owed[matched : self._text_before_calls].isspace():
            self._matched[TEXT] = self._text_before_calls
            if len(owed) == self._text_before_calls:
                del self._owed[TEXT]
        elif piece.channel == TEXT and self._unseen_calls:
            left = max(0, len(owed) - matched)
            if piece.text[left:].isspace():
                piece.replace_with(piece.text[:left])
                return piece.text[:left]
        return piece.text


def _differs() -> WentAstray:
    return WentAstray("its answer came out differently when it was generated again")


class Join:
    """For a turn that goes on from its raw output, with parsers that have not seen its beginning.

    Such a parser may be in the wrong state. It then takes text for reasoning, or reasoning for
    text, or swallows both. So its first output is compared with the tokens that it was given.
    """

    def __init__(
        self,
        channel: Channel,
        transcript: OpenAiTranscript,
        prompt_ids: "array[int] | None",
        *,
        is_validated: bool = False,
    ) -> None:
        """The worker must tell `prompt_ids`, if its engine does. JSON `is_validated` as a whole."""
        self._channel = channel
        self._transcript = transcript
        self._prompt_ids = prompt_ids
        self._is_validated = is_validated
        self._is_checked = False

    def fit(self, choice: Json) -> bool:
        self._confirm_prompt()
        if not self._is_checked:
            first = next(pieces_of(choice), None)
            if first is not None or choice.get("finish_reason"):
                self._check(first)
        return True

    def close(self) -> None:
        if not self._is_checked:
            self._check(None)

    def _confirm_prompt(self) -> None:
        expected, self._prompt_ids = self._prompt_ids, None
        if expected is not None and expected.tolist() != self._transcript.first_chunk()[1]:
            raise WentAstray("the next worker went on from another prompt")

    def _check(self, first: Piece | None) -> None:
        """The parser may have swallowed tags and white space before `first`, and nothing else."""
        self._is_checked, tokens = True, self._transcript.logprob_tokens
        spelled = self._transcript.spelling.decode(errors="ignore")
        words, text = spelled.lstrip(), first.text.lstrip() if first else ""
        if first is None:  # The turn has simply ended, which only its tokens can show.
            fits = tokens == 1 or bool(tokens and _IS_ONLY_TAGS(words)) or self._is_validated
        elif first.channel == self._channel:
            fits = words.startswith(text) or text.startswith(words)
            if fits and text:  # A parser may trim what it takes for the start of its text.
                space = spelled.removesuffix(words)
                first.replace_with(max(space + text, first.text, key=len))
        elif isinstance(first.channel, int):
            # vLLM's parsers for untagged calls take any output that begins with `{` or `[` for one.
            fits = bool(tag_at(words)) if words else self._channel == TEXT
        else:  # Reasoning has ended or begun, so a tag must have come, and not as text.
            fits = bool(tag_at(words)) and not (text and words.startswith(text))
        if not fits:
            raise WentAstray("the next worker's parser did not take up its output")


class SplitStops:
    """A joined worker cannot see a stop string that began before the break.

    So its first output waits, until there is enough of it to show that it completes none.
    """

    def __init__(self, stops: list[str], sent: Turn) -> None:
        self._stops = stops
        self._reach = max(map(len, stops)) - 1
        self._channel = sent.last_channel
        self._sent = sent.text_of(self._channel)[-self._reach - 1 :]
        self._added = 0  # Characters.

    def has_enough(self, choice: Json) -> bool:
        pieces = list(pieces_of(choice))
        self._added += sum(len(piece.text) for piece in pieces)
        has_moved_on = any(piece.channel != self._channel for piece in pieces)
        return has_moved_on or self._added >= self._reach or bool(choice.get("finish_reason"))

    def check(self, added: list[Piece]) -> None:
        text = self._sent + "".join(each.text for each in added if each.channel == self._channel)
        seam = len(self._sent)
        for stop in self._stops:
            if stop and stop in text[max(0, seam - len(stop) + 1) : seam + len(stop) - 1]:
                raise WentAstray("its rest completed a stop string that the client has in part")


class TokenCount:
    """For a client that has asked for logprobs or token ids, and must get each token once.

    Tokens without text, such as a call's opening tag, reach it ahead of the text. So a turn can be
    joined only where the two are level, and a replay leaves out as many tokens as the client has.
    """

    def __init__(self, sent: int) -> None:
        self.sent = sent
        self.to_skip = 0

    @staticmethod
    def of(choice: Json) -> int:
        return max(map(len, _token_lists(choice)))

    def skip(self, choice: Json) -> None:
        skipped = min(self.to_skip, self.of(choice))
        self.to_skip -= skipped
        for tokens in _token_lists(choice):
            del tokens[:skipped]


def _token_lists(choice: Json) -> tuple[list[object], list[object]]:
    return choice.get("token_ids") or [], (choice.get("logprobs") or {}).get("content") or []


def check_json(text: str, response_format: Json) -> None:
    """For an answer that was finished without its grammar."""
    try:
        is_any_object = response_format["type"] == "json_object"
        # The schema is a client's: it must fetch nothing, and its patterns must not backtrack.
        jsonschema_rs.validate(
            {"type": "object"} if is_any_object else response_format["json_schema"]["schema"],
            msgspec.json.decode(text),
            validate_formats=True,
            pattern_options=jsonschema_rs.RegexOptions(),
            offline=True,
        )
    except (*MALFORMED, KeyError, jsonschema_rs.ReferencingError):
        raise WentAstray("its rest did not fit its `response_format`") from None
