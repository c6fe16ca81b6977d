"""Which streams must not be continued."""

import msgspec

from proxy.engines import ANY_DIALECT
from proxy.engines.transcript import OpenAiTranscript, Transcript
from proxy.lifecycle.attempt import Attempt
from proxy.lifecycle.states import FINISHED
from proxy.prompts.tokenizer import MAX_TOKENIZED_BYTES
from proxy.protocol.chunks import CHAT
from proxy.protocol.errors import ApiError
from proxy.protocol.fields import NULL, Fields, given, is_list, is_text, read

# A grammar's or a parser's state dies with the worker, and a new one would start in mid-answer.
_BLOCKING_FIELDS = {
    **dict.fromkeys(("response_format", *ANY_DIALECT.grammar), "its output is structured"),
    **dict.fromkeys(("tools", "functions"), "tool calls are being parsed"),
    "echo": "it echoes the prompt",
    "prompt_embeds": "its prompt is not made of tokens",
}


class CannotResume(Exception):
    """The message completes "The stream cannot be resumed, because ..."."""


class _Message(msgspec.Struct, gc=False):
    content: msgspec.Raw = NULL


class _Part(msgspec.Struct, gc=False):
    type: str = ""


def can_move(attempt: Attempt, transcript: Transcript, *, has_prompt_ids: bool) -> bool:
    """Whether a stream that broke now could go on elsewhere. It mirrors what `Resumption` needs."""
    sequence = attempt.sequence
    if not sequence.resumes_left or not isinstance(transcript, OpenAiTranscript):
        return False
    if attempt.state >= FINISHED:
        return True
    if why_not_resumable(sequence.fields, transcript):
        return False
    tokenizer = sequence.request.model.tokenizer
    if transcript.token_ids:  # Such an engine has told the prompt's too.
        needs_tokenizer = given(sequence.fields, "stop")
    else:
        needs_tokenizer = sequence.path == CHAT or not is_text(sequence.fields.get("prompt", NULL))
    if not needs_tokenizer or sequence.request.model.tokenizer_is_loading:
        return True
    if tokenizer is None:
        return False
    return has_prompt_ids or bool(transcript.token_ids) or tokenizer.can_encode(sequence.fields)


def why_not_resumable(fields: Fields, transcript: Transcript) -> str | None:
    """Why a stream cannot be continued. This reads the whole chat, so do not ask it lightly."""
    for name in _BLOCKING_FIELDS.keys() & fields.keys():
        if given(fields, name) and not _switched_off(fields, name):
            return _BLOCKING_FIELDS[name]
    if "messages" in fields and not _is_all_text(fields["messages"]):
        return "token ids cannot carry its images or audio"
    return transcript.resume_blocker


def _is_all_text(messages: msgspec.Raw) -> bool:
    if len(messages) > MAX_TOKENIZED_BYTES:
        return False
    try:
        contents = (each.content for each in msgspec.json.decode(messages, type=list[_Message]))
        lists = filter(is_list, contents)
        parts = (p for each in lists for p in msgspec.json.decode(each, type=list[_Part | str]))
        return all(isinstance(part, str) or part.type == "text" for part in parts)
    except ValueError:
        return False


def _switched_off(fields: Fields, name: str) -> bool:
    try:
        if name == "tools":
            return bool(read(fields, "tool_choice", object) == "none")
        return name == "response_format" and read(fields, name, object) == {"type": "text"}
    except ApiError:
        return False
