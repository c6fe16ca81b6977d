"""Errors in Anthropic's shape."""

from proxy.protocol.errors import ApiError
from proxy.protocol.fields import encode

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def error_body(error: ApiError) -> bytes:
    kind = _TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    said: dict[str, object] = {"type": kind, "message": error.message}
    if error.param == "thread":  # The SDK's tool loop then sends whole conversations instead.
        said["details"] = {"error_code": "thread_unsupported_request", "unsupported": []}
    return encode({"type": "error", "error": said})
