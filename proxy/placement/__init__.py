"""Runs routing on the event loop. The request path calls the `Placer`, and feeds inform it."""

from proxy.placement.models import Model
from proxy.placement.names import ListedName, Selection
from proxy.placement.placer import Placer
from proxy.placement.status import RoutingStatus
from proxy.routing.bookings import Booking, Placement
from proxy.routing.errors import NotReady, QueueFull, Refusal, UnknownModel, Unservable
from proxy.routing.requests import RoutingRequest
from proxy.routing.settings import RoutingSettings

Ask = RoutingRequest  # Its name in release 0.1.0.

__all__ = [
    "Ask",
    "Booking",
    "ListedName",
    "Model",
    "NotReady",
    "Placement",
    "Placer",
    "QueueFull",
    "Refusal",
    "RoutingRequest",
    "RoutingSettings",
    "RoutingStatus",
    "Selection",
    "UnknownModel",
    "Unservable",
]
