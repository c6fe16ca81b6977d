"""Which streams can be continued: as plain text, as an agent's turn, or not at all."""

import asyncio
from time import monotonic

from controlplane.workers import Role
from proxy.budget import RETRY_SECONDS
from proxy.engines import ANY_DIALECT
from proxy.engines.openai_transcript import OpenAiTranscript
from proxy.engines.transcript import Transcript
from proxy.lifecycle.attempt import Attempt
from proxy.lifecycle.states import FINISHED
from proxy.prompts.media import is_all_text
from proxy.protocol.chunks import CHAT
from proxy.protocol.errors import ApiError, NoRoom, detach
from proxy.protocol.fields import NULL, Fields, given, is_text, read
from proxy.request import Sequence

_BLOCKING_FIELDS = {
    "echo": "it echoes the prompt",
    "suffix": "the engine builds another prompt around its suffix",
    "prompt_embeds": "its prompt is not made of tokens",
}


class CannotResume(Exception):
    """The message completes "The stream cannot be resumed, because ..."."""


class WentAstray(CannotResume):
    """A continuation does not fit what the client has. The client has seen nothing of it."""


async def wait_for_room(shortage: NoRoom, deadline: float) -> None:
    """Pause before the next try to get memory, or give up."""
    if shortage.final or monotonic() >= deadline:
        raise CannotResume(f"it is over the limit of {shortage.limit}") from None
    detach(shortage)
    await asyncio.sleep(RETRY_SECONDS)


def can_move(
    attempt: Attempt, transcript: Transcript, *, has_prompt_ids: bool, is_queued: bool
) -> bool:
    """Whether a stream that broke now could go on elsewhere. It mirrors what resuming needs."""
    sequence = attempt.sequence
    if not sequence.resumes_left or not isinstance(transcript, OpenAiTranscript):
        return False
    if attempt.state >= FINISHED:
        return True
    if why_not_resumable(sequence.fields, transcript):
        return False
    if is_turn(sequence, transcript):
        # A parser may keep a whole call to itself, so only tokens show that a worker is silent.
        # And without them the turn may have to be generated again, which need not come out alike.
        # Even with them, some parsers cannot go on. So it does not leave a worker that is alive.
        has_tokens = transcript.shown_tokens > 0
        sent_calls = transcript.has_calls and not sequence.holds_calls
        return has_tokens and not (is_queued or sent_calls or is_constrained(sequence.fields))
    model = sequence.request.model
    if transcript.token_ids:  # Such an engine has told the prompt's too.
        needs_tokenizer = given(sequence.fields, "stop")
    else:
        needs_tokenizer = needs_token_ids(sequence)
    if not needs_tokenizer or model.tokenizer_is_loading:
        return True
    if model.tokenizer is None:  # A worker may tokenize, but that is too unsure to move on.
        return False
    if has_prompt_ids or transcript.token_ids or transcript.worker.engine.can.tokenize:
        return True
    return not model.count_check.mismatch and model.tokenizer.can_encode(sequence.fields)


def needs_token_ids(sequence: Sequence) -> bool:
    """Only a completion of text can go on without them."""
    return sequence.path == CHAT or not is_text(sequence.fields.get("prompt", NULL))


def why_not_resumable(fields: Fields, transcript: Transcript) -> str | None:
    reasons = (reason for name, reason in _BLOCKING_FIELDS.items() if given(fields, name))
    return next(reasons, transcript.resume_blocker)


def is_turn(sequence: Sequence, transcript: OpenAiTranscript) -> bool:
    """Whether there is more to it than text. This reads the whole chat, so ask it seldom."""
    fields, worker = sequence.fields, transcript.worker
    if is_constrained(fields):
        return True
    if sequence.path != CHAT:
        return False
    if transcript.has_reasoning or transcript.has_calls or worker.reasoning_logprobs:
        return True
    has_parsers = not worker.engine.can.need_bridge or worker.role is Role.AGGREGATED
    if has_parsers and _has_tools(fields):
        return True
    return (hides_reasoning(fields) and not transcript.token_ids) or has_media(fields)


def is_constrained(fields: Fields) -> bool:
    """Whether a grammar holds the answer, which a new worker would apply from its beginning."""
    return has_format(fields) or has_other_grammar(fields)


def has_format(fields: Fields) -> bool:
    return given(fields, "response_format") and not _is(fields, "response_format", {"type": "text"})


def has_other_grammar(fields: Fields) -> bool:
    forces_call = given(fields, "tool_choice") and not _is(fields, "tool_choice", "auto", "none")
    return forces_call or any(given(fields, name) for name in ANY_DIALECT.grammar)


def hides_reasoning(fields: Fields) -> bool:
    names = ANY_DIALECT.show_reasoning
    return any(fields.get(name, NULL) != NULL and not given(fields, name) for name in names)


def has_media(fields: Fields) -> bool:
    return not is_all_text(fields["messages"])


def _has_tools(fields: Fields) -> bool:
    offered = given(fields, "tools") or given(fields, "functions")
    return offered and not _is(fields, "tool_choice", "none")


def _is(fields: Fields, name: str, *values: object) -> bool:
    try:
        return read(fields, name, object) in values
    except ApiError:
        return False
