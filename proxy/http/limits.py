"""What one replica accepts from its clients, and how it keeps them waiting."""

from dataclasses import dataclass

from proxy.budget import DEFAULT_LIMIT, MIB
from proxy.protocol.errors import ApiError

# nginx allows 32 KiB and h11 64 KiB.
MAX_HEAD_BYTES = 64 * 1024
# Apache allows 100 and nginx 1,000.
MAX_HEADERS = 1000
# On a route that counts against no limit. The largest such body is a stock worker's record.
MAX_FREE_BODY_BYTES = 64 * 1024
# An upload may take `client_timeout`, and longer for as long as it keeps up this pace.
MIN_UPLOAD_BYTES_PER_SECOND = 64 * 1024
# Longer than the 60 s of common balancers and client pools, so that they are the ones to close.
KEEP_ALIVE_SECONDS = 75.0
# Closing on a client that is still sending would reset the connection and hide our refusal.
LINGER_SECONDS = 5.0
# Unsent bytes, beyond the kernel's, at which a client is congested and its workers are not read.
WRITE_BUFFER_BYTES = 8 * 1024
# Deadlines are this coarse. One sweep for everyone is far cheaper than a timer for each request.
SWEEP_SECONDS = 0.5


@dataclass(frozen=True, slots=True)
class TransportCosts:
    memory: int  # Bytes for a connection by itself, as measured.
    grace: float  # An honest client's handshake, and then its request, come within these seconds.


PLAIN = TransportCosts(memory=8 * 1024, grace=0.2)
TLS = TransportCosts(memory=64 * 1024, grace=2.0)


@dataclass(frozen=True, slots=True, kw_only=True)
class ClientLimits:
    max_body_bytes: int = 128 * MIB  # Room for several base64 images.
    max_buffered_bytes: int = DEFAULT_LIMIT
    max_requests: int = 20_000
    client_timeout: float = 30.0  # For sending a request, and for leaving an answer unread.
    total_timeout: float | None = None  # For a whole answer. Few workloads have a safe value.
    ping_interval: float = 2.0  # Under any read timeout in use. Only quiet streams are pinged.
    early_pings: bool = False


def too_large(limit: int) -> ApiError:
    return ApiError(413, f"The request body exceeds {limit} bytes.", code="request_too_large")
