"""The request fields that each release knows, and their rules. A worker refuses any other."""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from devengine.core.errors import Refused

RELEASES = ("early", "mid", "late")
VERSIONS = {"early": "0.21.0", "mid": "1.2.0", "late": "1.4.0"}


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_BOTH_ROUTES = _names("""
    add_special_tokens best_of disaggregated_params early_stopping echo frequency_penalty
    ignore_eos include_stop_str_in_output length_penalty logit_bias logprobs lora_request
    max_tokens min_p min_tokens model n presence_penalty repetition_penalty response_format seed
    skip_special_tokens spaces_between_special_tokens stop stop_token_ids stream stream_options
    temperature top_k top_p top_p_min truncate_prompt_tokens use_beam_search user
""")
_COMPLETION_ONLY = _names("detokenize prompt return_context_logits suffix")
_CHAT_ONLY = _names("""
    add_generation_prompt cache_salt chat_template chat_template_kwargs documents
    max_completion_tokens messages prompt_token_ids reasoning_effort tool_choice tools top_logprobs
""")
_LATE_CHAT_ONLY = _names("""
    agent_hierarchy client_metadata injected_chat_template_kwargs media_io_kwargs
    mm_processor_kwargs parallel_tool_calls prompt_token_ids_b64 service_tier store thinking
""")
_ADDED_TO_BOTH = {
    "early": _names(""),
    "mid": _names("prompt_ignore_length"),
    "late": _names("""
        conversation_params kv_hints priority prompt_ignore_length thinking_token_budget
    """),
}
_NEVER_NULL = _names("""
    add_generation_prompt add_special_tokens detokenize ignore_eos include_stop_str_in_output
    min_p min_tokens n repetition_penalty return_context_logits skip_special_tokens
    spaces_between_special_tokens top_k top_p_min use_beam_search
""")
_STREAM_OPTIONS = _names("continuous_usage_stats include_usage")

_EARLY = _names("request_type first_gen_tokens ctx_request_id encoded_opaque_state draft_tokens")
_MID = _EARLY | _names("disagg_request_id ctx_dp_rank ctx_info_endpoint schedule_style")
_LATE = _MID | _names("ctx_usage first_gen_log_probs return_prompt_token_ids_b64")
HANDOFF_FIELDS = {"early": _EARLY, "mid": _MID, "late": _LATE}


class SchemaViolation(Refused):
    """Found before the handler runs, and so reported in another shape than its errors."""


class CachedTokens(msgspec.Struct):
    cached_tokens: int = 0


class ContextUsage(msgspec.Struct):
    prompt_tokens_details: CachedTokens | None = None


class Handoff(msgspec.Struct, kw_only=True):
    """`disaggregated_params`."""

    request_type: Literal["context_only", "generation_only", "context_and_generation"]
    first_gen_tokens: list[int] | None = None
    ctx_request_id: int | None = None
    disagg_request_id: int | None = None
    encoded_opaque_state: str | None = None
    draft_tokens: list[int] | None = None
    ctx_dp_rank: int | None = None
    ctx_info_endpoint: str | None = None
    schedule_style: int | None = None
    first_gen_log_probs: list[float] | None = None
    ctx_usage: ContextUsage | None = None
    return_prompt_token_ids_b64: bool = False

    def as_known_to(self, release: str) -> dict[str, Any]:
        fields = msgspec.structs.asdict(self)
        return {name: value for name, value in fields.items() if name in HANDOFF_FIELDS[release]}


def check_fields(fields: Mapping[str, Any], release: str, *, chat: bool) -> None:
    if unknown := _unknown_fields(fields, release, chat=chat):
        raise SchemaViolation(f"Extra inputs are not permitted: {', '.join(sorted(unknown))}")
    if nulls := [name for name in fields.keys() & _NEVER_NULL if fields[name] is None]:
        raise SchemaViolation(f"These cannot be null: {', '.join(sorted(nulls))}")
    problem = _chat_problem(fields, release) if chat else _completion_problem(fields, release)
    if problem:
        raise SchemaViolation(problem)


def _unknown_fields(fields: Mapping[str, Any], release: str, *, chat: bool) -> set[str]:
    known = _BOTH_ROUTES | _ADDED_TO_BOTH[release] | (_CHAT_ONLY if chat else _COMPLETION_ONLY)
    if chat and release == "late":
        known |= _LATE_CHAT_ONLY
    if "max_tokens" in fields:
        known -= {"max_completion_tokens"}  # They are two names of one field.
    unknown = fields.keys() - known
    objects = {"disaggregated_params": HANDOFF_FIELDS[release], "stream_options": _STREAM_OPTIONS}
    for name, keys in objects.items():
        if isinstance(value := fields.get(name), dict):
            unknown |= {f"{name}.{key}" for key in value.keys() - keys}
    return unknown


def _completion_problem(fields: Mapping[str, Any], release: str) -> str | None:
    if fields.get("suffix"):
        return "`suffix` is not supported"
    if fields.get("logprobs") and release == "early":
        return "`logprobs` is not supported"
    if fields.get("stream_options") and not fields.get("stream"):
        return "`stream_options` needs `stream`"
    return None


def _chat_problem(fields: Mapping[str, Any], release: str) -> str | None:
    if not isinstance(fields.get("messages"), list):
        return "`messages` is required, even beside `prompt_token_ids`"
    if fields.get("stream_options") is not None and not fields.get("stream"):
        return "`stream_options` needs `stream`"
    needs_no_logprobs = (None, 0) if release == "late" else (None,)
    if fields.get("top_logprobs") not in needs_no_logprobs and not fields.get("logprobs"):
        return "`top_logprobs` needs `logprobs`"
    needs_no_tools = ("none", "auto") if release == "late" else ("none",)
    if fields.get("tool_choice", "none") not in needs_no_tools and not fields.get("tools"):
        return "`tool_choice` needs `tools`"
    if fields.get("tool_choice") == "required" and release != "late":
        return "`tool_choice` must be none, auto or a function"
    if isinstance(salt := fields.get("cache_salt"), str) and not salt.strip():
        return "`cache_salt` cannot be blank"
    return None
