"""What a client is told when routing has no worker for it."""

from proxy.protocol.errors import ApiError
from proxy.routing.errors import QueueFull, Refusal, UnknownModel, Unservable


def api_error(refusal: Refusal) -> ApiError:
    match refusal:
        case UnknownModel():
            return ApiError(404, str(refusal), code="model_not_found", param="model")
        case QueueFull():
            return ApiError(429, str(refusal), code="queue_full", retry_after=refusal.retry_after)
        case Unservable():
            return ApiError(400, str(refusal), code="no_suitable_worker")
        case _:
            return ApiError(
                503, f"Cluster is not ready: {refusal}", code="not_ready", retry_after=1
            )
