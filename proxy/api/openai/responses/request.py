"""Translates a Responses request into a chat."""

from proxy.api.front_end import ParsedRequest
from proxy.api.openai.responses.items import read_conversation
from proxy.api.openai.responses.tools import read_tools
from proxy.api.openai.responses.writer import ResponsesWriter
from proxy.api.translation.request import PASSED_FIELDS, ChatRequest, Effort, TokenLimit
from proxy.api.translation.values import check_known, options, spelling, unsupported
from proxy.protocol.errors import bad_field
from proxy.protocol.fields import NULL, Fields, is_object, raw, read

_KNOWN_FIELDS = PASSED_FIELDS | {
    *("model", "stream", "max_output_tokens", "instructions", "input", "include", "truncation"),
    *("tools", "tool_choice", "parallel_tool_calls", "reasoning", "text"),
    # These concern billing, caching and OpenAI's records, and not the answer.
    *("store", "metadata", "client_metadata", "user", "safety_identifier", "service_tier"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "stream_options"),
}
_ONLY_REPEATED = {"metadata", "user", "prompt_cache_key"}  # Nothing else checks that they are text.
_LOGPROBS = "message.output_text.logprobs"  # All else that `include` can name is never there.


def translate_response(fields: Fields, chat: ChatRequest) -> ParsedRequest:
    check_known(fields, _KNOWN_FIELDS)
    for name in fields.keys() & _ONLY_REPEATED:
        spelling(fields[name], name)
    if _LOGPROBS in (read(fields, "include", list[str]) or ()):
        raise unsupported("include", _LOGPROBS)
    if (truncation := read(fields, "truncation", str)) not in (None, "disabled"):
        raise unsupported("truncation", truncation)
    if "prompt_cache_options" in fields:  # Its `prewarm` asks for no answer at all.
        options(fields, "prompt_cache_options", {"mode", "ttl", "comparison_response_id"})
    chat.limit_output(read(fields, "max_output_tokens", TokenLimit))
    ends_unfinished = read_conversation(fields, chat)
    callees = read_tools(fields, chat)
    if "reasoning" in fields:
        _reason(fields, chat)
    if "text" in fields:
        _format_text(fields, chat)
    if ends_unfinished:  # As vLLM takes it.
        chat.continue_final_message()
    chat.finish("input")
    writer = ResponsesWriter(chat, fields, callees)
    parsed = chat.parsed(writer)
    parsed.copied_bytes += writer.echo_bytes
    return parsed


def _reason(fields: Fields, chat: ChatRequest) -> None:
    """The reasoning comes whole, in place of any summary."""
    reasoning = options(fields, "reasoning", {"effort", "summary", "generate_summary", "context"})
    if effort := read(reasoning, "reasoning.effort", Effort):
        chat.set_effort(effort)
    if read(reasoning, "reasoning.context", str) not in (None, "auto"):  # The template decides.
        chat.ignore("reasoning.context")


def _format_text(fields: Fields, chat: ChatRequest) -> None:
    text = options(fields, "text", {"format", "verbosity"})
    if read(text, "text.verbosity", str) not in (None, "medium"):
        chat.ignore("text.verbosity")
    form = options(text, "text.format", {"type", "name", "description", "schema", "strict"})
    kind = read(form, "text.format.type", str) if form else "text"
    if kind != "json_schema" and "text.format.schema" in form:
        raise bad_field("text.format.schema", "needs the type `json_schema`")
    if kind == "json_object":
        chat.body["response_format"] = raw({"type": kind})
    elif kind == "json_schema":
        if not is_object(form.get("text.format.schema", NULL)):
            raise bad_field("text.format.schema", "must be an object")
        del form["text.format.type"]
        given = {name.removeprefix("text.format."): value for name, value in form.items()}
        chat.require_schema({"name": raw("output")} | given)
    elif kind != "text":
        raise unsupported("text.format.type", kind)
