"""All that the doctor knows of particular engines: what to change for each problem.

The flags are those of vLLM 0.32.0, SGLang 1.0.1, TensorRT-LLM's `trtllm-serve` and LightLLM's
`api_server`.
"""

from controlplane.capabilities import Engine
from muster.doctor.findings import Problem

# The name and the label of the metric that counts the tokens which a decode worker has pulled. An
# engine that has no connector ignores a hand-off and computes the prompt again, with no other sign.
TRANSFER_COUNTERS = {Engine.VLLM: ("vllm:prompt_tokens_by_source_total", "external_kv_transfer")}

_MUSTERS_TOKENIZER = "give the agent or the proxies the engine's own with --tokenizer"

_ANY_ENGINE = {
    Problem.DOWN: "Read the engine's log, and restart it if it is dead or hung.",
    Problem.KEY_REFUSED: "Give proxies, agents and this command its key with --worker-api-key.",
    Problem.NO_PARTNER: (
        "Start or undrain one with the same model, weights, engine, version and cache format. "
        'See "Pairing" in docs/agent.md.'
    ),
    Problem.NOT_ANY_ROLE: (
        'Restart the engine as "Workers of any role" in docs/agent.md says, or give its agent '
        "the one --role that it can have."
    ),
    Problem.TRANSFER_FAILS: "Register it with --role aggregated, or name its --engine.",
    Problem.OTHER_WEIGHTS: "Start all workers of a model from the same weights and settings.",
    Problem.NO_TOKENIZER: f"To count tokens and resume chats, {_MUSTERS_TOKENIZER}.",
    Problem.OTHER_TOKENIZER: f"Use one tokenizer: {_MUSTERS_TOKENIZER}.",
    Problem.OTHER_TEMPLATE: "Give the agent the engine's template with --chat-template.",
    Problem.NO_TEMPLATE: "To serve chats, start the engine with a chat template.",
    Problem.EVENTS_UNUSABLE: "Restart the engine while its agent runs, so that no event is missed.",
    Problem.EVENTS_WRONG: (
        "Its events do not describe its cache. Give its agent --no-kv-events, "
        "so that routing goes by its own history."
    ),
    Problem.FEED_DOWN: "Check that the feed's host can be reached and has this --cluster-secret.",
    Problem.NO_CACHE_REPORT: "Have the engine report usage.prompt_tokens_details.cached_tokens.",
    Problem.CACHE_OFF: "Turn on the engine's prefix cache.",
    Problem.HITS_DIFFER: "Give the proxies the engine's block size with --tokens-per-block.",
    Problem.NOT_RESUMED: (
        "The engine must take token ids as a prompt, and Muster needs its --tokenizer. "
        "With --no-resume-streams, proxies end a broken stream with an error instead."
    ),
}

_VLLM_EVENTS = (
    """--kv-events-config '{"enable_kv_cache_events": true, "endpoint": "tcp://127.0.0.1:5557", """
    """"replay_endpoint": "tcp://127.0.0.1:5657"}'"""
)
_SGLANG_EVENTS = (
    """--kv-events-config '{"publisher": "zmq", "endpoint": "tcp://*:5557", """
    """"replay_endpoint": "tcp://*:5657"}'"""
)
_AGENT_READS = "Run an agent beside it, without --no-kv-events."
_EVENTS_LOST = (
    "Check that the prefix cache is on, and that the agent reaches the endpoint in "
    "--kv-events-config. If it has another address there, give the agent --kv-events-endpoint."
)
_OTHER_TEMPLATE = (
    "Give the agent the engine's --chat-template and --default-chat-template-kwargs. "
    "All workers of a model need the same."
)
_OTHER_TEMPLATE_FILE = (
    "Give the agent the engine's --chat_template as --chat-template. "
    "All workers of a model need the same."
)

_BY_ENGINE: dict[Engine, dict[Problem, str]] = {
    Engine.VLLM: {
        Problem.TRANSFER_FAILS: (
            """Start both with --kv-transfer-config '{"kv_connector": "NixlConnector", """
            """"kv_role": "kv_producer"}' (kv_consumer for decode), and set """
            "VLLM_NIXL_SIDE_CHANNEL_HOST to an address that the other can reach."
        ),
        Problem.OTHER_WEIGHTS: (
            "Start all with the same model, --revision, --quantization and --kv-cache-dtype."
        ),
        Problem.OTHER_TOKENIZER: f"Check the engine's --tokenizer, or {_MUSTERS_TOKENIZER}.",
        Problem.OTHER_TEMPLATE: _OTHER_TEMPLATE,
        Problem.NO_TEMPLATE: "To serve chats, start it with --chat-template.",
        Problem.EVENTS_OFF: f"Start it with {_VLLM_EVENTS}. {_AGENT_READS}",
        Problem.EVENTS_LOST: _EVENTS_LOST,
        Problem.NO_CACHE_REPORT: "Start it with --enable-prompt-tokens-details.",
        Problem.CACHE_OFF: "Start it with --enable-prefix-caching.",
    },
    Engine.SGLANG: {
        Problem.TRANSFER_FAILS: (
            "Start both with their --disaggregation-mode and the same "
            "--disaggregation-transfer-backend and --page-size. "
            "Decode must reach prefill's --disaggregation-bootstrap-port."
        ),
        Problem.OTHER_WEIGHTS: (
            "Start all with the same --model-path, --revision, --quantization and --kv-cache-dtype."
        ),
        Problem.OTHER_TOKENIZER: f"Check the engine's --tokenizer-path, or {_MUSTERS_TOKENIZER}.",
        Problem.OTHER_TEMPLATE: _OTHER_TEMPLATE,
        Problem.NO_TEMPLATE: "To serve chats, start it with --chat-template.",
        Problem.EVENTS_OFF: f"Start it with {_SGLANG_EVENTS}. {_AGENT_READS}",
        Problem.EVENTS_LOST: _EVENTS_LOST,
        Problem.EVENTS_UNUSABLE: (
            "Use SGLang 1.0 or later, and restart it while its agent runs if it is that already."
        ),
        Problem.NO_CACHE_REPORT: (
            "Start it, and any decode worker, with --enable-cache-report "
            "and without --disable-radix-cache."
        ),
        Problem.CACHE_OFF: "Start it without --disable-radix-cache.",
    },
    Engine.TRTLLM: {
        Problem.TRANSFER_FAILS: (
            "Set the same cache_transceiver_config.backend in both workers' "
            "--extra_llm_api_options, and disable_overlap_scheduler: true for prefill. If they "
            "have an internal_request_auth_key, give proxies and this command "
            "--internal-request-auth-key."
        ),
        Problem.OTHER_WEIGHTS: "Start all with the same model, --hf_revision and --kv_cache_dtype.",
        Problem.OTHER_TOKENIZER: f"Check the engine's --tokenizer, or {_MUSTERS_TOKENIZER}.",
        Problem.OTHER_TEMPLATE: _OTHER_TEMPLATE_FILE,
        Problem.NO_TEMPLATE: "To serve chats, start it with --chat_template.",
        Problem.EVENTS_OFF: (
            "Its --extra_llm_api_options need kv_cache_config.event_buffer_max_size: 16384. "
            "An agent without --no-kv-events, or else a monitor, reads them."
        ),
        Problem.NO_CACHE_REPORT: "Use a release that reports cached tokens. No flag turns that on.",
        Problem.CACHE_OFF: (
            "Set kv_cache_config.enable_block_reuse: true in its --extra_llm_api_options."
        ),
    },
    Engine.LIGHTLLM: {
        Problem.TRANSFER_FAILS: (
            "Check both workers' --run_mode, and that each --host is an address that the other can "
            "reach. Their agents need one --cluster-secret, and their logs name the failed step."
        ),
        Problem.OTHER_WEIGHTS: "Start all with the same --model_dir and --data_type.",
        Problem.OTHER_TOKENIZER: f"Check the engine's --model_dir, or {_MUSTERS_TOKENIZER}.",
        Problem.OTHER_TEMPLATE: _OTHER_TEMPLATE_FILE,
        Problem.NO_TEMPLATE: "To serve chats, start it with --chat_template.",
        Problem.NO_CACHE_REPORT: "Use a release that reports cached tokens. No flag turns that on.",
        Problem.CACHE_OFF: "Start it without --disable_dynamic_prompt_cache.",
    },
}


def fix_for(problem: Problem, engine: Engine) -> str | None:
    """None if the engine lacks the feature, so that nothing can be done."""
    return _BY_ENGINE.get(engine, {}).get(problem) or _ANY_ENGINE.get(problem)
