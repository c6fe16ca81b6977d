"""A tiny request of the proxy's own, which shows whether a silent worker still does real work."""

from contextlib import ExitStack, suppress

from controlplane.capabilities import Handoff
from controlplane.workers import Role, Worker
from proxy.budget import Account
from proxy.engines import ADAPTERS
from proxy.protocol.chunks import CHAT, COMPLETIONS
from proxy.protocol.fields import Fields, encode, raw
from proxy.upstream.exchange import Exchange
from proxy.upstream.faults import WorkerFault
from proxy.upstream.pool import ConnectionPool

# Prefill makes the first token, so it takes a few more to show that decoding works.
TOKENS = 4

_TEXT = "Count from one to ten: one, two,"
_UNFIT_STATUSES = frozenset(range(400, 500)) - {408, 429}


class NoCanaryFits(Exception):
    """The worker refuses every request that we know how to make."""


def needs_partner(worker: Worker) -> bool:
    return worker.role is not Role.AGGREGATED and worker.engine.can.handoff is Handoff.DUAL_DISPATCH


async def send_canary(
    pool: ConnectionPool, partner: ConnectionPool | None, account: Account
) -> None:
    """Until it has been answered or has failed. An answer shows in the pool's progress."""
    with suppress(WorkerFault):
        for path, fields in _requests(pool.worker):
            if await _status_of(pool, partner, path, fields, account) not in _UNFIT_STATUSES:
                return
        raise NoCanaryFits


def _requests(worker: Worker) -> list[tuple[bytes, Fields]]:
    model = {"model": raw(worker.model or "default")}
    short = model | {"max_tokens": raw(1 if worker.role is Role.PREFILL else TOKENS)}
    return [
        (COMPLETIONS, short | {"prompt": raw(_TEXT)}),
        (CHAT, short | {"messages": raw([{"role": "user", "content": _TEXT}])}),
        (b"/v1/embeddings", model | {"input": raw(_TEXT)}),
    ]


async def _status_of(
    pool: ConnectionPool,
    partner: ConnectionPool | None,
    path: bytes,
    fields: Fields,
    account: Account,
) -> int:
    legs = [pool]
    if partner is not None:
        legs.append(partner)
        prefill = pool.worker if pool.worker.role is Role.PREFILL else partner.worker
        fields = fields | ADAPTERS[prefill.engine].pairing_fields(prefill)
    exchanges: list[Exchange] = []
    with ExitStack() as cleanup:
        for leg in legs:
            exchange = (await leg.connect()).send(path, encode(fields), account=account)
            cleanup.callback(exchange.discard)
            cleanup.callback(exchange.close, within=1.0)  # The partner may be a moment behind.
            exchanges.append(exchange)
        await exchanges[0].wait()
    return exchanges[0].status
