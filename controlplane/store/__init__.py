"""Where membership is kept: etcd, or the built-in store."""

from controlplane.store.interface import (
    Changes,
    Entry,
    LeaseLost,
    Put,
    Store,
    StoreDenied,
    StoreError,
    StoreFull,
    StoreRefusal,
)
from controlplane.store.settings import BuiltinSettings, EtcdSettings, StoreSettings

__all__ = [
    "BuiltinSettings",
    "Changes",
    "Entry",
    "EtcdSettings",
    "LeaseLost",
    "Put",
    "Store",
    "StoreDenied",
    "StoreError",
    "StoreFull",
    "StoreRefusal",
    "StoreSettings",
    "connect",
]


def connect(settings: StoreSettings) -> Store:
    """A client for `async with`. It does not wait for the store to be up."""
    # Imported here so that only those who use etcd pay for loading gRPC.
    if isinstance(settings, EtcdSettings):
        from controlplane.store.etcd import EtcdStore

        return EtcdStore(settings)

    from controlplane.store.remote import RemoteStore

    return RemoteStore(settings)
