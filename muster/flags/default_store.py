"""Which store a command uses when nothing names one: the local etcd, or that of a `muster up`.

Each `muster up` has a private folder among the temporary files. It writes its store's flag and
address into a note there, and holds a lock on that note while it runs. The kernel drops the lock
however the process ends, so a note that is not locked is stale. A command believes only locked
notes of its own user, and uses one only if nothing listens at etcd's usual address. It says so on
the standard error whenever there was a choice.
"""

import fcntl
import os
import socket
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click

from controlplane.net.urls import host_and_port
from controlplane.store import EtcdSettings

FOLDER_PREFIX = "muster-"
NOTE = "store-flag"
PROBE_TIMEOUT = 1.0  # Loopback accepts or refuses at once, unless the listener's backlog is full.


class StoreFlag(NamedTuple):
    name: str  # `--etcd` or `--store`.
    url: str

    def __str__(self) -> str:
        return f"{self.name} {self.url}"


def default_store() -> StoreFlag:
    usual = StoreFlag("--etcd", EtcdSettings.LOCAL)
    if not (running := announced()):
        return usual
    choices = " or ".join(map(str, running))
    if _usual_address_is_taken():
        click.echo(f"Using the etcd at {usual.url}. For `muster up`, give {choices}", err=True)
        return usual
    if len(running) > 1:
        raise click.UsageError(f"Several clusters of `muster up` are running. Give {choices}")
    click.echo(f"Using the cluster of `muster up`: {running[0]}", err=True)
    return running[0]


@contextmanager
def announcing(store: StoreFlag, folder: Path) -> Iterator[None]:
    """Lets this user's commands find `store`. `folder` is a temporary one with `FOLDER_PREFIX`."""
    with open(folder / NOTE, "x", opener=partial(os.open, mode=0o600)) as note:
        print(store, file=note, flush=True)
        fcntl.flock(note, fcntl.LOCK_EX)  # Last, so that a locked note is whole.
        yield


def announced() -> list[StoreFlag]:
    """The stores of this user's running `muster up`s."""
    try:
        folders = sorted(Path(tempfile.gettempdir()).glob(f"{FOLDER_PREFIX}*"))
    except OSError:  # A read-only container has no place for temporary files.
        return []
    return [store for folder in folders if (store := _read_note(folder))]


def _usual_address_is_taken() -> bool:
    try:
        socket.create_connection(host_and_port(EtcdSettings.LOCAL), PROBE_TIMEOUT).close()
    except OSError as error:
        return not isinstance(error, ConnectionRefusedError)  # In doubt, it may be a real cluster.
    return True


def _read_note(path: Path) -> StoreFlag | None:
    """It goes by descriptors, so that nobody can swap the folder once it has been checked."""
    with suppress(OSError, ValueError), ExitStack() as opened:
        folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        opened.callback(os.close, folder)
        if not _is_private(folder):
            return None
        note = opened.enter_context(open(NOTE, opener=partial(os.open, dir_fd=folder)))
        if _is_private(note.fileno()) and _is_locked(note.fileno()):
            name, url = note.read().split()
            return StoreFlag(name, url)
    return None


def _is_private(descriptor: int) -> bool:
    status = os.fstat(descriptor)
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _is_locked(descriptor: int) -> bool:
    """Tries a shared lock, so that two commands at once do not take each other for `muster up`."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False
