"""Errors as clients see them."""

import math

import msgspec

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    429: "rate_limit_error",
}


class ApiError(Exception):
    """Ends a request with `status` and a body in OpenAI's shape."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        retry_after: float | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code
        self.param = param
        self.retry_after = retry_after
        self._headers = headers or {}

    @property
    def fields(self) -> dict[str, str | None]:
        fallback = "invalid_request_error" if self.status < 500 else "server_error"
        return {
            "message": self.message,
            "type": _TYPES.get(self.status, fallback),
            "param": self.param,
            "code": self.code,
        }

    @property
    def body(self) -> bytes:
        return msgspec.json.encode({"error": self.fields})

    @property
    def headers(self) -> dict[str, str]:
        if self.retry_after is None:
            return self._headers
        return self._headers | {"retry-after": str(max(1, math.ceil(self.retry_after)))}

    def saying(self, message: str) -> "ApiError":
        """The same error in other words."""
        return ApiError(
            self.status, message, code=self.code, param=self.param, retry_after=self.retry_after
        )


class NoRoom(ApiError):
    """The replica lacks the memory or the descriptors: for now (429), or for good (413)."""

    def __init__(
        self,
        limit: str,
        *,
        final: bool = False,
        admitted: bool = False,
        resource: str = "concurrency",
    ) -> None:
        if final:
            message = f"This request alone would exceed this proxy's limit of {limit}."
            super().__init__(413, message, code="request_too_large")
        else:
            message = f"This proxy is at its limit of {limit}."
            super().__init__(
                429, message, code="no_memory" if admitted else "overloaded", retry_after=1
            )
        self.limit = limit
        self.final = final
        self.resource = resource  # The cause, as the metrics name it.


class BadField(ApiError):
    """The refusal of one field of a request, by name."""

    def __init__(self, name: str, complaint: str) -> None:
        super().__init__(400, f"`{name}` {complaint}.", param=name)
        self._complaint = complaint

    def within(self, parent: str) -> "BadField":
        return BadField(f"{parent}.{self.param}", self._complaint)


def bad_field(name: str, complaint: str) -> BadField:
    return BadField(name, complaint)


def detach(error: BaseException) -> None:
    """Drop the tracebacks of an error that has been dealt with, and of those behind it.

    A traceback holds its frames, and they hold the request's body. Whenever one of them also holds
    the error, that is a cycle, and the body would stay until the garbage collector next came by.
    """
    behind = [error.__cause__, error.__context__, *getattr(error, "exceptions", ())]
    error.__traceback__ = error.__cause__ = error.__context__ = None
    for other in filter(None, behind):
        detach(other)
