"""The flags of `muster proxy`, in groups that each make one object of settings."""

from collections.abc import Callable
from dataclasses import fields
from functools import wraps
from typing import Any

import click

from muster.flags.shared import SECONDS, Decorator, flag, flags, worker_key_flag
from proxy.http.limits import ClientLimits
from proxy.lifecycle.retries import WAIT_FOR_RESTART, WAIT_FOR_WORKER, RetrySettings
from proxy.upstream.pools import UpstreamSettings

POSITIVE = click.IntRange(min=1)


def _group(keyword: str, kind: type[Any], *options: Decorator) -> Decorator:
    """Hands the command `keyword`: a `kind` made of the flags that are named like its fields."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @flags(*options)
        @wraps(command)
        def with_group(**kwargs: Any) -> Any:
            settings = kind(**{field.name: kwargs.pop(field.name) for field in fields(kind)})
            return command(**kwargs, **{keyword: settings})

        return with_group

    return decorate


_CLIENTS, _UPSTREAM, _RETRIES = ClientLimits(), UpstreamSettings(), RetrySettings()

client_flags = _group(
    "clients",
    ClientLimits,
    flag(
        "--max-body-bytes",
        type=POSITIVE,
        default=_CLIENTS.max_body_bytes,
        help="A larger request gets 413.",
    ),
    flag(
        "--max-buffered-bytes",
        type=POSITIVE,
        default=_CLIENTS.max_buffered_bytes,
        help="The memory for all open requests together. Beyond it, 429.",
    ),
    flag(
        "--max-requests",
        type=POSITIVE,
        default=_CLIENTS.max_requests,
        help="Open requests in each replica. Beyond it, 429.",
    ),
    flag(
        "--client-timeout",
        type=SECONDS,
        default=_CLIENTS.client_timeout,
        help="How long a client may stall, sending a request or reading an answer.",
    ),
    flag(
        "--total-timeout",
        type=SECONDS,
        help="For a whole answer, with its retries. By default there is no limit.",
    ),
    flag(
        "--ping-interval",
        type=click.FloatRange(min=0),
        default=_CLIENTS.ping_interval,
        help="Seconds of quiet after which a stream gets a comment. 0 sends none.",
    ),
    flag(
        "--early-pings",
        is_flag=True,
        help="Ping a stream before its first token too. The first ping commits the 200.",
    ),
)

upstream_flags = _group(
    "upstream",
    UpstreamSettings,
    worker_key_flag,
    flag(
        "--internal-request-auth-key",
        "handoff_key",
        metavar="KEY",
        help="Signs hand-offs, for TensorRT-LLM workers that have this key.",
    ),
    flag(
        "--connect-timeout",
        type=SECONDS,
        default=_UPSTREAM.connect_timeout,
        help="For connecting to a worker.",
    ),
    flag(
        "-r",
        "--first-token-timeout",
        "--request_timeout",  # As TensorRT-LLM spells it.
        type=SECONDS,
        default=_UPSTREAM.first_token_timeout,
        help="For each leg of a streamed request to start answering.",
    ),
    flag(
        "--silence-timeout",
        type=SECONDS,
        default=_UPSTREAM.silence_timeout,
        help="Between two tokens. A stream that cannot move gets at least six times as long.",
    ),
)

retry_flags = _group(
    "retries",
    RetrySettings,
    flag(
        "--max-retries",
        type=click.IntRange(min=0),
        default=_RETRIES.max_retries,
        help="Further tries after workers have failed a request.",
    ),
    flag(
        "--wait-for-worker",
        type=click.FloatRange(min=0),
        show_default=f"{WAIT_FOR_WORKER:g}",
        help="Seconds that a request which has lost its worker waits for another.",
    ),
    flag(
        "--wait-for-restart",
        type=click.FloatRange(min=0),
        show_default=f"--wait-for-worker if that is given, else {WAIT_FOR_RESTART:g}",
        help="The same, for a stream that has begun.",
    ),
    flag(
        "--resume-streams/--no-resume-streams",
        default=_RETRIES.resume_streams,
        help="Continue a broken stream on another worker.",
    ),
    flag(
        "--hold-tool-calls/--no-hold-tool-calls",
        default=_RETRIES.hold_tool_calls,
        help="Send a turn's tool calls only once it has ended, so that a resume can redo them.",
    ),
)
