"""The Responses API, without stored state. A request goes to the workers as a chat if it can."""

from proxy.api.front_end import DeferredParse, ParsedRequest
from proxy.api.openai.responses import native
from proxy.api.openai.responses.request import translate_response
from proxy.api.translation.request import translate
from proxy.budget import Account
from proxy.placement import Placer
from proxy.protocol.errors import BadField, bad_field, detach
from proxy.protocol.fields import Fields, given

_STATEFUL = ("previous_response_id", "conversation", "background")


def parse(placer: Placer, fields: Fields) -> DeferredParse:
    for name in _STATEFUL:
        if given(fields, name):
            raise bad_field(name, "needs stored responses, and the next request may go elsewhere")

    async def translated(account: Account) -> ParsedRequest:
        try:
            return await translate(translate_response, fields, placer, account)
        except BadField as refusal:
            detach(refusal)
            return native.parse(fields, refusal)

    return translated
