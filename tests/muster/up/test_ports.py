import socket
from contextlib import ExitStack
from urllib.parse import urlsplit

import click
import pytest

from muster.up import ports
from muster.up.plan import HOST, Plan
from tests.harness import free_port


@pytest.fixture
def usual(monkeypatch):
    monkeypatch.setattr(ports, "DASHBOARD_PORT", free_port())
    return ports.DASHBOARD_PORT


def test_the_dashboard_has_the_same_port_each_time(usual):
    for _ in range(2):
        with ExitStack() as claims:
            assert ports.claim_dashboard_port(None, claims) == usual


def test_the_usual_port_gives_way_but_one_that_was_given_is_insisted_on(usual, capsys):
    with socket.create_server(("127.0.0.1", usual)), ExitStack() as claims:
        assert ports.claim_dashboard_port(None, claims) == 0
        assert f"Port {usual} is taken" in capsys.readouterr().out
        with pytest.raises(click.ClickException, match="--dashboard-port"):
            ports.claim_dashboard_port(usual, claims)


def test_two_clusters_that_start_at_once_share_no_port(usual):
    api = free_port()
    with ExitStack() as first, ExitStack() as second:
        ports.claim_api_port(api, first)
        ports.claim_dashboard_port(None, first)
        assert ports.claim_dashboard_port(None, second) == 0
        with pytest.raises(click.ClickException, match="--port"):
            ports.claim_api_port(api, second)


def test_a_planned_port_is_lent_to_nobody_before_its_process_listens(tmp_path):
    plan = Plan(tmp_path)
    planned = {urlsplit(plan.monitor(0).url).port for _ in range(50)}
    for _ in range(5000):  # By chance alone, some dozens of these would get a planned port.
        with socket.create_server((HOST, 0)) as other:
            assert other.getsockname()[1] not in planned
    for port in planned:
        socket.create_server((HOST, port)).close()
