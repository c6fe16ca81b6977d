"""The Responses API, without stored state. A request goes to the workers as a chat if it can."""

from proxy.api.front_end import DeferredParse, ParsedRequest, cache_key_in
from proxy.api.openai.responses import native
from proxy.api.openai.responses.request import translate_response
from proxy.api.translation.request import translate
from proxy.budget import Account
from proxy.placement import Placer
from proxy.protocol.errors import BadField, NoRoom, bad_field, detach
from proxy.protocol.fields import Fields, given

_STATEFUL = ("previous_response_id", "conversation", "background")


def parse(placer: Placer, fields: Fields) -> DeferredParse:
    for name in _STATEFUL:
        if given(fields, name):
            raise bad_field(name, "needs stored responses, and the next request may go elsewhere")

    async def translated(account: Account) -> ParsedRequest:
        try:
            parsed = await translate(translate_response, fields, placer, account)
        except (BadField, NoRoom) as refusal:  # Passing it on takes less memory, too.
            if isinstance(refusal, NoRoom) and not refusal.final:
                raise
            detach(refusal)
            parsed = native.parse(fields, refusal)
        parsed.cache_key = cache_key_in(fields)
        return parsed

    return translated
