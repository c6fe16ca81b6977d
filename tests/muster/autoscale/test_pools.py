import pytest
from click.testing import CliRunner

from muster.autoscale.pools import Pool, Scope, parse_bound
from muster.commands.autoscale import command
from tests.muster.autoscale.world import POOL, worker


def test_the_narrowest_bound_counts():
    most = dict(map(parse_bound, ["3", "decode=4", "a:b=c:*=5", "a:b=c:Prefill=6"]))
    scope = Scope(("a:b=c", "m"), most=most)
    pools = [("m", "any"), ("m", "generation"), ("a:b=c", "any"), ("a:b=c", "context")]
    assert [scope.bounds(Pool(*pool)) for pool in pools] == [(1, 3), (1, 4), (1, 5), (1, 6)]


def test_a_lower_bound_names_a_pool_that_does_not_exist_yet():
    scope = Scope(least=dict([parse_bound("any=2")]))
    existing = [Pool("m", "context"), Pool("other", "generation")]
    assert scope.pools("m", existing) == {Pool("m", "any"), Pool("m", "context")}
    assert Scope(roles=("any",)).pools("m", existing) == {Pool("m", "any")}


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ([], "Give --compose, or both"),
        (["--dry-run", "--start-command=true"], "Give --compose, or both"),
        (["--compose", "--stop-command=true"], "not both"),
        (["--min=3", "--max=decode=2"], "--min is 3 for generation workers, above --max of 2"),
        (["--min=9"], "above --max of 8"),
        (["--max=0"], "at least 1"),
        (["--min=-1"], "is not N, ROLE=N"),
        (["--min=encode=1"], "'encode' is not context"),
        (["--max=m:any=2"], "no --model does"),
        (["--start-command=true {host}"], "{host} is none of {instance}"),
        (["--start-command=true 'a"], "No closing quotation"),
        (["--start-command=no-such-program"], "a program that can be run"),
    ],
)
def test_wrong_flags_are_explained(flags, problem):
    result = CliRunner().invoke(command, flags)
    assert result.exit_code == 2
    assert problem in result.output


def test_a_pool_has_the_workers_that_know_its_model_by_another_name():
    workers = [
        worker("usual", aliases=("short", "latest")),
        worker("lists-ours", model="/models/m", aliases=("m",)),
        worker("listed", model="short"),
        worker("successor", model="m2", aliases=("latest",)),
    ]
    assert [POOL.has(each) for each in POOL.with_one_name(workers)] == [True, True, True, False]
