import time

from muster.autoscale.drivers.driver import NoDriver
from muster.autoscale.jobs import Jobs
from muster.autoscale.ledger import Instance, Phase
from muster.autoscale.phases import Job
from tests.muster.autoscale.world import POOL, worker


class SlowDrains:
    async def drain(self, worker, report, within):
        for _ in range(3):
            report(["1 request on proxy p"])


async def test_a_late_drain_says_what_it_waits_for(caplog):
    jobs = Jobs(POOL, NoDriver(), SlowDrains(), 300, lambda: None)
    async with jobs.tasks:
        for name, age in (("late", 1000), ("recent", 0)):
            instance = Instance(name=name, phase=Phase.DRAINING, since=time.time() - age)
            jobs.begin(Job.DRAIN, instance, worker(name))
    [warning] = caplog.messages
    assert "drain of late" in warning and warning.endswith("waits for 1 request on proxy p")
