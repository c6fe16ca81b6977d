"""What is done on behalf of workers that have no agent to do it."""

from controlplane.registry import keys, records
from controlplane.registry.records import Marking
from controlplane.store import Put, Store
from controlplane.workers import State, Worker


async def enlist(store: Store, worker: Worker) -> None:
    """Add a worker that a flag or a file names. A monitor evicts and restores it from then on."""
    await store.commit({keys.WORKERS + worker.id: Put(records.encode_worker(worker))})


async def set_state(store: Store, worker_id: str, state: State) -> int:
    """Drain, park or undrain a worker, and return the revision from which that holds.

    The state has a key of its own, since a stock record may be signed, or on its worker's lease.
    """
    revision = await store.commit({keys.STATES + worker_id: Put(records.encode(Marking(state)))})
    assert revision is not None  # Nothing was expected.
    return revision
