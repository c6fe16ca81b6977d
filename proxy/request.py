"""One sequence to generate: one prompt, one answer."""

from msgspec import Struct, field

from proxy.budget import Account
from proxy.placement import Model, RoutingRequest
from proxy.protocol.fields import Fields
from proxy.timeline import Timeline

COMPLETIONS = b"/v1/completions"
CHAT = b"/v1/chat/completions"
GENERATE = b"/generate"


class Job(Struct):
    path: bytes  # The route to call on the workers.
    fields: Fields
    headers: bytes  # Those of the client's that workers may see.
    stream: bool
    model: Model
    ask: RoutingRequest
    timeline: Timeline
    account: Account = field(default_factory=Account.uncounted)  # The whole request's.
    resumes_left: int = 0
