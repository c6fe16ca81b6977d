"""Which streams must not be continued."""

from proxy.engines import ANY_DIALECT
from proxy.engines.transcript import OpenAiTranscript, Transcript
from proxy.lifecycle.attempt import Attempt
from proxy.lifecycle.states import FINISHED
from proxy.prompts.media import is_all_text
from proxy.protocol.chunks import CHAT
from proxy.protocol.errors import ApiError
from proxy.protocol.fields import NULL, Fields, given, is_text, read
from proxy.request import Sequence

# A grammar's or a parser's state dies with the worker, and a new one would start in mid-answer.
_BLOCKING_FIELDS = {
    **dict.fromkeys(("response_format", *ANY_DIALECT.grammar), "its output is structured"),
    **dict.fromkeys(("tools", "functions"), "tool calls are being parsed"),
    "echo": "it echoes the prompt",
    "suffix": "the engine builds another prompt around its suffix",
    "prompt_embeds": "its prompt is not made of tokens",
}


class CannotResume(Exception):
    """The message completes "The stream cannot be resumed, because ..."."""


def can_move(attempt: Attempt, transcript: Transcript, *, has_prompt_ids: bool) -> bool:
    """Whether a stream that broke now could go on elsewhere. It mirrors what `Resumption` needs."""
    sequence = attempt.sequence
    if not sequence.resumes_left or not isinstance(transcript, OpenAiTranscript):
        return False
    if attempt.state >= FINISHED:
        return True
    if why_not_resumable(sequence.fields, transcript):
        return False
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


def why_not_resumable(fields: Fields, transcript: OpenAiTranscript) -> str | None:
    """Why a stream cannot be continued. This reads the whole chat, so do not ask it lightly."""
    for name in _BLOCKING_FIELDS.keys() & fields.keys():
        if given(fields, name) and not _switched_off(fields, name):
            return _BLOCKING_FIELDS[name]
    if "messages" in fields and not is_all_text(fields["messages"]):
        return "token ids cannot carry its images or audio"
    for name in ANY_DIALECT.show_reasoning:
        if fields.get(name, NULL) != NULL and not given(fields, name) and not transcript.token_ids:
            return "the engine has kept its reasoning to itself"
    return transcript.resume_blocker


def _switched_off(fields: Fields, name: str) -> bool:
    try:
        if name == "tools":
            return bool(read(fields, "tool_choice", object) == "none")
        return name == "response_format" and read(fields, name, object) == {"type": "text"}
    except ApiError:
        return False
