"""Which store a command uses, with and without a `muster up`."""

import os
import socket
import tempfile
from contextlib import ExitStack
from pathlib import Path

import click
import pytest

from controlplane.store import BuiltinSettings, EtcdSettings
from muster.commands import proxy
from muster.flags.default_store import FOLDER_PREFIX, NOTE, StoreFlag, announced, announcing
from muster.flags.shared import store_flags

# Settings are only parsed here, so nothing connects to these.
ONE, OTHER = StoreFlag("--etcd", "http://127.0.0.1:1"), StoreFlag("--store", "http://127.0.0.1:2")
GIVEN = "http://127.0.0.1:3"


@pytest.fixture
def up(tmp_path, monkeypatch):
    """Announces a store as `muster up` does, until the test ends, and gives its folder."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with ExitStack() as running:

        def up(store):
            folder = Path(tempfile.mkdtemp(prefix=FOLDER_PREFIX))
            running.enter_context(announcing(store, folder))
            return folder

        up.end = running.close
        yield up


@pytest.fixture(params=["the shared flags", "proxy"])
def store_of(request, monkeypatch, usual_port):
    """The store that a command line leads to. The proxy chooses its defaults in its own way."""
    found = []
    monkeypatch.setattr(proxy, "run_one", lambda settings: found.append(settings.store))
    monkeypatch.setattr("muster.logs.configure", lambda *_: None)
    shared = click.command()(store_flags(lambda store: found.append(store)))

    def store_of(*words):
        command = proxy.command if request.param == "proxy" else shared
        command.main(list(words), standalone_mode=False)
        return found.pop()

    return store_of


def usual(**credentials):
    return EtcdSettings((EtcdSettings.LOCAL,), **credentials)


@pytest.mark.parametrize(
    ("store", "settings"), [(ONE, EtcdSettings((ONE.url,))), (OTHER, BuiltinSettings(OTHER.url))]
)
def test_a_running_cluster_is_found_and_named(up, store_of, capsys, store, settings):
    up(store)
    assert store_of() == settings
    assert capsys.readouterr() == ("", f"Using the cluster of `muster up`: {store}\n")


def test_a_flag_or_a_variable_wins_in_silence(up, store_of, capsys, monkeypatch):
    up(ONE), up(OTHER)
    assert store_of("--etcd", GIVEN) == EtcdSettings((GIVEN,))
    assert store_of("--store", GIVEN) == BuiltinSettings(GIVEN)
    assert store_of("--etcd-user", "u", "--etcd-password", "p") == usual(user="u", password="p")
    monkeypatch.setenv("MUSTER_ETCD", GIVEN)
    assert store_of() == EtcdSettings((GIVEN,))
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("store_of", ["proxy"], indirect=True)
def test_a_proxy_with_a_registry_of_its_own_joins_nobody(up, store_of):
    up(ONE)
    assert store_of("--worker-urls", GIVEN) is None
    assert store_of("--serve-cluster-storage") is None


def test_a_cluster_at_the_usual_address_is_not_shadowed(up, store_of, usual_port, capsys):
    up(ONE)
    with socket.create_server(("127.0.0.1", usual_port)):
        assert store_of() == usual()
    assert f"For `muster up`, give {ONE}" in capsys.readouterr().err


def test_of_two_clusters_neither_is_guessed(up, store_of):
    up(ONE), up(OTHER)
    with pytest.raises(click.UsageError) as refusal:
        store_of()
    assert str(ONE) in refusal.value.message
    assert str(OTHER) in refusal.value.message


def test_the_note_of_a_cluster_that_has_ended_misleads_nobody(up, store_of, capsys):
    folder = up(ONE)
    up.end()
    assert (folder / NOTE).exists()
    assert store_of() == usual()
    assert capsys.readouterr().err == ""
    up(OTHER)
    assert store_of() == BuiltinSettings(OTHER.url)


@pytest.mark.parametrize(("name", "mode"), [(".", 0o770), (".", 0o707), (NOTE, 0o666)])
def test_what_others_can_write_is_not_believed(up, name, mode):
    (up(ONE) / name).chmod(mode)
    assert announced() == []


def test_another_users_cluster_is_not_ours(up, monkeypatch):
    up(ONE)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert announced() == []


def test_links_and_other_strays_are_passed_over(up, tmp_path):
    (tmp_path / "muster-link").symlink_to(up(ONE))
    (tmp_path / "muster-empty").mkdir()
    os.mkfifo(tmp_path / "muster-pipe")
    (up(OTHER) / NOTE).write_bytes(b"\xff")
    assert announced() == [ONE]


def test_a_machine_needs_no_place_for_temporary_files(store_of, monkeypatch):
    def nowhere():
        raise FileNotFoundError("No usable temporary directory found")

    monkeypatch.setattr(tempfile, "gettempdir", nowhere)
    assert store_of() == usual()
