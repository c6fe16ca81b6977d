"""Other routers' command lines, respelled as ours.

click has no flags with a varying number of values, and `--help` is better without synonyms.
"""

from collections.abc import Iterator, Sequence

SYNONYMS = {
    "--policy": "--router",
    "--prefill-policy": "--context-router",
    "--decode-policy": "--generation-router",
    "--backend": "--engine",
    "--tokenizer-path": "--tokenizer",
    "--model-path": "--tokenizer",
    "--worker-startup-timeout-secs": "--server-start-timeout",
    "--request-timeout-secs": "--first-token-timeout",
    "--shutdown-grace-period-secs": "--shutdown-timeout",
    "--max-payload-size": "--max-body-bytes",
    "--retry-max-retries": "--max-retries",
    "--disable-retries": "--max-retries=0",
    "--health-check-interval-secs": "--probe-interval",
    "--health-check-timeout-secs": "--probe-timeout",
    "--prometheus-port": "--admin-port",
    "--otlp-traces-endpoint": "--otlp-endpoint",
    "--cors-allowed-origins": "--cors-origins",
    "--tls-cert-path": "--tls-cert",
    "--tls-key-path": "--tls-key",
}

# What these switch on is always on.
IMPLIED = ("--pd-disaggregation", "--vllm-pd-disaggregation", "--dp-aware", "--enable-igw")

# These tune what Muster does in another way. None of them guards anything.
IGNORED = (
    "--metrics-log-interval",
    "--telemetry",
    "--no-telemetry",
    "--mini-lb",
    "--worker-startup-check-interval",
    "--eviction-interval-secs",
    "--max-tree-size",
    "--log-dir",
    "--prometheus-host",
    "--prometheus-duration-buckets",
    "--request-id-headers",
    "--max-concurrent-requests",
    "--queue-size",
    "--queue-timeout-secs",
    "--retry-initial-backoff-ms",
    "--retry-max-backoff-ms",
    "--retry-backoff-multiplier",
    "--retry-jitter-factor",
    "--cb-failure-threshold",
    "--cb-success-threshold",
    "--cb-timeout-duration-secs",
    "--cb-window-duration-secs",
    "--disable-circuit-breaker",
    "--health-failure-threshold",
    "--health-success-threshold",
    "--health-check-endpoint",
    "--disable-health-check",
    "--enable-trace",
)

LOG_LEVELS = {"trace": "debug", "verbose": "debug", "warn": "warning", "internal_error": "critical"}
_LOG_LEVEL_FLAGS = ("-l", "--log-level", "--log_level")


def respell(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """The command line for click, and the flags that were dropped from it as ignored."""
    ours, ignored = [], []
    for flag, values in _phrases(words):
        if flag in IGNORED:
            ignored.append(flag)
        elif flag == "--prefill" and values:
            ours += [flag, ",".join(values)]
        elif flag == "--worker-urls":
            ours += [word for url in values for word in (flag, url)]
        elif SYNONYMS.get(flag, flag) == "--cors-origins" and values:
            ours += ["--cors-origins", ",".join(values)]
        elif flag in _LOG_LEVEL_FLAGS:
            ours += [flag, *(LOG_LEVELS.get(level.lower(), level) for level in values)]
        else:
            ours += values if flag in IMPLIED else [SYNONYMS.get(flag, flag), *values]
    return ours, list(dict.fromkeys(ignored))


def _phrases(words: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Each flag with the values after it, the first of which may be attached by `=`."""
    starts = [i for i, word in enumerate(words) if i == 0 or _is_flag(word)]
    for start, end in zip(starts, [*starts[1:], len(words)], strict=False):
        word, values = words[start], list(words[start + 1 : end])
        flag, attached, value = word.partition("=")
        if attached and flag in (*SYNONYMS, *IGNORED, *_LOG_LEVEL_FLAGS, "--prefill"):
            yield flag, [value, *values]
        else:
            yield word, values


def _is_flag(word: str) -> bool:
    return word.startswith("-") and not word[1:2].isdigit()
