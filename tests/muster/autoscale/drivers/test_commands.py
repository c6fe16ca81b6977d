import psutil
import pytest

from muster.autoscale.drivers import programs
from muster.autoscale.drivers.commands import STOP_VALUES, Command, CommandDriver
from muster.autoscale.drivers.driver import DriverError
from muster.autoscale.ledger import Instance, Phase
from muster.autoscale.pools import Pool
from tests.harness import eventually
from tests.muster.autoscale.world import POOL, worker


def parse(text):
    return Command.parse(text, STOP_VALUES)


def driver(text):
    return CommandDriver(parse(text), parse(text), timeout=30)


def instance(**fields):
    return Instance(name="i-1", phase=Phase.STOPPING, since=0, **fields)


async def test_values_arrive_whole_as_arguments_and_variables(tmp_path):
    script, seen = tmp_path / "my script", tmp_path / "seen"
    script.write_text(f"""#!/bin/sh\nprintf '%s\\n' "$@" "$MUSTER_WORKER_MODEL" >{seen}\n""")
    script.chmod(0o700)
    model = "a b; 'c' $HOME {role}"
    stopping = driver(f"'{script}' --model={{model}} {{host}} {{address}} ${{x}}")
    await stopping.stop(Pool(model, "any"), instance(url="http://[::1]:8001"))
    assert seen.read_text().splitlines() == [f"--model={model}", "::1", "[::1]:8001", "${x}", model]


@pytest.mark.parametrize(
    ("text", "model"),
    [
        ("echo {model}", "--help"),
        ("echo {model}", ""),
        ("sh -c 'echo {model}'", "a;b"),
        ("sh -c {model}", "a b"),
        ("env ssh host start {model}", "a b"),
    ],
)
def test_a_value_cannot_become_an_option_or_code(text, model):
    assert parse(text).fill({"model": "org/m-1.5"})[-1].endswith("org/m-1.5")
    with pytest.raises(DriverError, match=r"\{model\} is"):
        parse(text).fill({"model": model})


async def test_a_worker_is_known_by_its_label_or_by_the_address_that_its_start_printed():
    printing = driver(r"printf 'Starting\r\naddress=b:1\r\n'")
    known = {"i-1": instance(address=await printing.start(POOL, "i-1"))}
    labelled = [worker(name, labels={"instance": label}) for name, label in ("ax", "c-")]
    survey = await printing.survey(POOL, [*labelled, worker("b"), worker("d")], known)
    assert survey.instance_of == {"a": "x", "b": "i-1"}


async def test_an_address_that_is_promised_twice_is_that_of_the_new_start():
    new = Instance(name="i-0", phase=Phase.STARTING, since=0, address="b:1")
    known = {"i-0": new, "i-1": instance(address="b:1")}
    assert (await driver("true").survey(POOL, [worker("b")], known)).instance_of == {"b": "i-0"}


async def test_a_failure_quotes_only_the_end_of_the_output():
    with pytest.raises(DriverError, match=r"(?s)status 3: .{900,1000}$") as failure:
        await programs.run(["sh", "-c", "seq 10000 >&2; exit 3"], 30)
    assert str(failure.value).endswith("\n10000")


async def test_a_command_that_hangs_is_ended_with_its_children():
    with pytest.raises(DriverError, match=r"did not finish in 0\.5 s: \d+") as failure:
        await programs.run(["sh", "-c", "sleep 60 & echo $!; wait"], 0.5)
    child = int(str(failure.value).split()[-1])
    await eventually(
        lambda: not psutil.pid_exists(child) or psutil.Process(child).status() == "zombie"
    )


async def test_a_command_that_floods_is_ended(monkeypatch):
    monkeypatch.setattr(programs, "MAX_OUTPUT_BYTES", 1 << 20)
    with pytest.raises(DriverError, match="wrote more than 1 MiB"):
        await programs.run(["sh", "-c", "head -c 2000000 /dev/zero; sleep 60"], 30)


async def test_a_daemon_that_a_command_leaves_behind_is_not_waited_for():
    daemon = psutil.Process(int(await programs.run(["sh", "-c", "sleep 60 & echo $!"], 30)))
    assert daemon.status() != "zombie"
    daemon.kill()
