"""Takes the cluster's addresses out of a text that a client will see."""

import ipaddress
import re

from controlplane.workers import Worker

HIDDEN = "<worker>"

_ADDRESS = re.compile(
    r"""
    \b\d{1,3}(?:\.\d{1,3}){3}(?::\d+)?\b           # IPv4.
    | \[[0-9a-f]*:[0-9a-f:.]+(?:%\w+)?\]:\d+       # IPv6, with a port.
    | (?<=://)[^\s/:'"]+:\d+                       # A URL's host, if it has a port,
    | (?:(?<=tcp://)|(?<=ipc://)|(?<=grpc://))[^\s'",]+  # or a scheme that no client would send.
    | (?<![\w.-])[a-z][a-z0-9.-]*(?<!\.py):\d{4,5}\b  # A name and a port.
    | (?<=\(['"])[\w.-]+['"],\ \d{2,5}(?=[,)])     # The same, as Python's sockets show them.
    | (?:(?<=host=)|(?<=host=['"])|(?<=host['"]:\ ['"]))[\w.-]+
    """,
    re.VERBOSE | re.IGNORECASE,
)
_MAYBE_IPV6 = re.compile(r"(?<![\w:])[0-9a-f]*:[0-9a-f]*:[0-9a-f:]*[0-9a-f](?![\w:])", re.I)


def hide_addresses(text: str, worker: Worker) -> str:
    """`worker` is the one that wrote it, whose own name we know in any form."""
    text = _ADDRESS.sub(HIDDEN, text.replace(worker.address, HIDDEN))
    if not worker.host.isalpha():  # A host called `decode` cannot be told from the word.
        text = re.sub(rf"(?<![\w.-]){re.escape(worker.host)}(?![\w-])", HIDDEN, text)
    return _MAYBE_IPV6.sub(_unless_plain_text, text)


def _unless_plain_text(match: re.Match[str]) -> str:
    try:
        ipaddress.IPv6Address(match[0])
    except ValueError:  # A time of day, say.
        return match[0]
    return HIDDEN
