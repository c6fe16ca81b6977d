"""An adapter for each engine, which alone knows its field names, reply shapes and quirks.

An engine's adapter is the class `Adapter` in the module that has the engine's name. What the rest
of Muster may ask about an engine is in `controlplane/capabilities.py`.
"""

from importlib import import_module

from controlplane.capabilities import Engine
from proxy.engines.adapter import Dialect, EngineAdapter
from proxy.protocol.fields import Fields, check_copied, raw, read, without

ADAPTERS: dict[Engine, EngineAdapter] = {
    engine: import_module(f"{__name__}.{engine}").Adapter() for engine in Engine
}
# A client may write in any engine's dialect, whichever engine then serves it.
ANY_DIALECT = Dialect.union(adapter.dialect for adapter in ADAPTERS.values())


def drop_handoff_fields(fields: Fields) -> Fields:
    """They tell a worker where to connect, and a wrong one can kill it: no client may set them."""
    reserved = ANY_DIALECT.handoff
    for name in ANY_DIALECT.merged:
        if name in fields:
            check_copied(name, len(fields[name]))
            fields = fields | {name: raw(without(read(fields, name, Fields) or {}, *reserved))}
    return fields if reserved.isdisjoint(fields) else without(fields, *reserved)
