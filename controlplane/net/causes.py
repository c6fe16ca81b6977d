"""Putting what the kernel or a server said into a message."""

import os
import re
import socket
import ssl
from collections.abc import Iterable

_IP_ADDRESS = r"(?:ipv[46]:)?(?:\d{1,3}(?:\.\d{1,3}){3}|(?:\[|%5B)[\w:.%]+(?:\]|%5D))"


def root_cause(error: BaseException) -> str:
    """What went wrong at the bottom, such as "Connection refused". Libraries wrap and reword it."""
    if isinstance(error, TimeoutError):
        return "timed out"
    if isinstance(error, ssl.SSLError | socket.gaierror):  # Their numbers are not the kernel's.
        return error.strerror or str(error)
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    if isinstance(error, BaseExceptionGroup):  # One error for each address of a name.
        return root_cause(error.exceptions[0])
    if deeper := error.__cause__ or error.__context__:
        return root_cause(deeper)
    return str(error) or type(error).__name__


def without_addresses(text: str, hosts: Iterable[str]) -> str:
    """`text` as a client may see it: with no IP address, and none of these host names."""
    places = "|".join([_IP_ADDRESS, *map(re.escape, hosts)])
    return re.sub(rf"(?<![\w-])(?:{places})(?::\d+)?(?![\w-])", "[address]", text)
