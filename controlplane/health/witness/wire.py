"""A POST of a JSON list of questions, and a line of JSON for each as soon as it is answered."""

from typing import Annotated

import msgspec

from controlplane.health.rules import Finding

PROBES_PATH = "/probes"


class Question(msgspec.Struct, frozen=True):
    worker: str  # An id and never a URL, so that a proxy can be aimed only at registered workers.
    timeout: Annotated[float, msgspec.Meta(gt=0)]


class Reply(msgspec.Struct, frozen=True):
    worker: str
    finding: Finding | None  # None if this proxy does not know the worker.
