"""The engines that Muster knows, and one table of what each can do.

Code outside an engine's own modules never tests which engine it has. It asks for a capability, as
in `worker.engine.can.take_token_ids`. A member of `Engine` is all the registration that an engine
needs: records and `--engine` accept its name, and the proxy loads `proxy/engines/<name>.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import Self


class Handoff(Enum):
    """How a request gets from its prefill worker to its decode worker."""

    NONE = auto()  # It cannot, so every worker is aggregated.
    # Prefill answers first, with what decode needs to pull the KV blocks. A worker of either role
    # also serves a request that comes with no hand-off.
    PREFILL_FIRST = auto()
    # Both legs leave at once and find each other. Neither worker answers without a partner.
    DUAL_DISPATCH = auto()


@dataclass(frozen=True, slots=True, kw_only=True)
class Capabilities:
    """The defaults describe a server of which we know only that it has OpenAI's routes."""

    handoff: Handoff = Handoff.NONE
    native_api: str | None = None  # The front end whose routes its own server has too.

    # Its workers
    report_role: bool = False  # It says for certain which role it has, and may change it.
    need_bridge: bool = False  # A prefill or decode worker has no HTTP routes: its agent adds them.
    ignore_model_name: bool = False  # Workers that give different names may serve the same model.
    keep_perf_metrics: bool = False  # It has `/perf_metrics` and `/steady_clock_offset`.
    choose_rank: bool = False  # It may have several ranks, and neither shows them nor takes one.
    refuse_unknown_fields: bool = False  # And it knows few of a chat's beyond OpenAI's oldest.
    tokenize: bool = False  # It has `/tokenize` and `/detokenize`.
    # If there are any, it applies an adapter only on these, and not for the adapter's bare name.
    lora_path_routes: frozenset[str] = frozenset()
    salted_routes: frozenset[str] = frozenset()  # Those on which it obeys a `cache_salt`.

    # Its KV events
    omit_salts: bool = False  # So a salted prompt's blocks look like anyone's.
    poll_kv_events: bool = False  # They are read from `/kv_cache_events`, and not from ZMQ.
    # Its releases whose events have no `medium` hash each page alone, so those are of no use.
    send_unchained_hashes: bool = False

    # Its completions
    take_token_ids: bool = False  # As a prompt.
    default_max_tokens: int | None = None  # None if there is no limit, or none that we know of.
    clip_max_tokens: bool = False  # It cuts a limit that exceeds the context, and does not refuse.
    need_do_sample: bool = False  # It is greedy unless that field is set.
    # Unlike its chats, they ignore the sampling defaults in the model's `generation_config.json`.
    sample_only_chats_by_model: bool = False
    # Fields beyond OpenAI's that it is known to accept. Some engines refuse any other.
    extra_fields: frozenset[str] = frozenset()

    # Its streams
    send_finish_reason: bool = False  # Always, so that a stream without one has been cut short.
    stream_logprobs: bool = False
    stream_usage: bool = False  # In every chunk, if asked for `continuous_usage_stats`.
    count_reasoning_tags: bool = False  # Its count of reasoning tokens includes those around them.


class Engine(StrEnum):
    can: Capabilities

    def __new__(cls, name: str, can: Capabilities | None = None) -> Self:
        engine = str.__new__(cls, name)
        engine._value_, engine.can = name, can or Capabilities()
        return engine

    @classmethod
    def which(cls, test: Callable[[Capabilities], bool]) -> frozenset[Self]:
        """Those whose capabilities pass the test."""
        return frozenset(engine for engine in cls if test(engine.can))

    # fmt: off
    TRTLLM = "trtllm", Capabilities(
        handoff=Handoff.PREFILL_FIRST,
        ignore_model_name=True,
        keep_perf_metrics=True,
        choose_rank=True,
        refuse_unknown_fields=True,
        salted_routes=frozenset({"/v1/chat/completions"}),
        omit_salts=True,
        poll_kv_events=True,
        take_token_ids=True,
        extra_fields=frozenset({"add_special_tokens"}),
        send_finish_reason=True,
        stream_usage=True,
    )
    SGLANG = "sglang", Capabilities(
        handoff=Handoff.DUAL_DISPATCH,
        native_api="sglang",
        report_role=True,
        tokenize=True,
        lora_path_routes=frozenset({
            "/generate", "/v1/chat/completions", "/v1/completions", "/v1/embeddings",
        }),
        salted_routes=frozenset({
            "/generate", "/v1/chat/completions", "/v1/completions", "/v1/responses",
        }),
        send_unchained_hashes=True,
        take_token_ids=True,
        default_max_tokens=16,
        sample_only_chats_by_model=True,
        extra_fields=frozenset({"do_sample"}),
        send_finish_reason=True,
        stream_logprobs=True,
        stream_usage=True,
        count_reasoning_tags=True,
    )
    VLLM = "vllm", Capabilities(
        handoff=Handoff.PREFILL_FIRST,
        tokenize=True,
        salted_routes=frozenset({
            "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings",
            "/v1/rerank",
        }),
        take_token_ids=True,
        default_max_tokens=16,
        extra_fields=frozenset({
            "add_special_tokens", "allowed_token_ids", "do_sample", "return_token_ids",
        }),
        send_finish_reason=True,
        stream_logprobs=True,
        stream_usage=True,
    )
    # These are the bridge's completions. A whole LightLLM server's lack the extra fields, and
    # refuse a limit that is too high.
    LIGHTLLM = "lightllm", Capabilities(
        handoff=Handoff.DUAL_DISPATCH,
        native_api="lightllm",
        need_bridge=True,
        take_token_ids=True,
        clip_max_tokens=True,
        need_do_sample=True,
        extra_fields=frozenset({"add_special_tokens", "do_sample", "return_token_ids"}),
        send_finish_reason=True,
        stream_logprobs=True,
        stream_usage=True,
    )
    OPENAI = "openai", Capabilities()
    # fmt: on
