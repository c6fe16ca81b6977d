"""`record_auth_key`: only workers whose records are signed with it get requests."""

import hashlib
import hmac
import json
import logging

from msgspec.structs import replace

from controlplane.registry.roster import Roster, WorkerRecord
from controlplane.registry.view import Departure, Update

log = logging.getLogger(__name__)


def only_signed(update: Update, roster: Roster, key: str) -> Update:
    unsigned = {w.id for w in update.workers if not _is_signed(roster.records[w.id], key)}
    for worker_id in unsigned:
        log.warning("Not using %s: its record is not signed with the record_auth_key", worker_id)
    return replace(
        update,
        # One of them may have had a signed record until now.
        departures=dict.fromkeys(unsigned, Departure.REPLACED) | update.departures,
        workers=tuple(worker for worker in update.workers if worker.id not in unsigned),
    )


def _is_signed(record: WorkerRecord, key: str) -> bool:
    value = json.loads(record.entry.value)
    signature = str(value.pop("signature", ""))
    signed = json.dumps({"key": record.key, "value": value}, sort_keys=True, separators=(",", ":"))
    digest = hmac.new(key.encode(), signed.encode(), hashlib.sha256).hexdigest()
    return hmac.compare_digest(signature.encode(), f"sha256={digest}".encode())
