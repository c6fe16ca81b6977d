"""An engine whose prefill answers with the name of a shelf, from which its decode takes blocks."""

import msgspec

from proxy.engines.adapter import Dialect, unstreamed
from proxy.engines.prefill_first import DecodeRequest, PrefillFirst
from proxy.protocol.fields import raw


class Adapter(PrefillFirst):
    dialect = Dialect(handoff={"put_on_shelf", "take_from_shelf"})

    def prefill_fields(self, legs, prefill):
        return unstreamed(legs.sequence.fields) | {"put_on_shelf": raw(True)}

    def read_prefill(self, legs, prefill, body):
        shelf = msgspec.json.decode(body)["shelf"]
        return DecodeRequest(legs.sequence.fields | {"take_from_shelf": raw(shelf)})
