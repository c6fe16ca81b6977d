import pytest

from tests.chaos.blows import Blows
from tests.chaos.soak import soak
from tests.chaos.turns import APIS


@pytest.mark.timeout(420)
def test_no_request_is_lost_in_one_round_of_every_blow(tmp_path):
    report = soak(tmp_path, seed=1, requests=500, slow_blows=False)
    assert report.tally.failed == []
    assert report.tally.wrong == []
    assert report.tally.right >= 500
    assert len({(turn.path, turn.streamed) for turn in report.tally.turns}) == 2 * len(APIS)
    assert report.broken_turns
    assert len(report.blows) == len(Blows.TO_WORKERS + Blows.TO_CONTROL)
    assert (report.misused_tickets, report.tracebacks) == (0, [])
