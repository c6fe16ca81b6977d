"""The planner before the production router and the devengine's batching, in virtual time.

Every token is simulated, and the planner knows only what the replicas have counted and learned.
That is too slow for a day. It serves the tests, and checks the coarse model of `cluster.py`.
"""

from collections import defaultdict
from functools import partial
from itertools import count

import msgspec

from benchmarks.goodput.simulation import Simulation
from controlplane.feeds.demand import Demand
from controlplane.planning.plan import Advice
from controlplane.planning.planner import Memory, step
from controlplane.planning.sampler import Sampler
from controlplane.planning.tuning import SAMPLE_SECONDS
from controlplane.registry.records import Autoscaler
from controlplane.workers import ANY_ROLE, Role


class PlannedSimulation:
    def __init__(self, simulation: Simulation, startup: float, acts: bool = True):
        """Unless it `acts`, the advice is only noted."""
        self.simulation, self.memory = simulation, Memory()
        self.advice: list[dict[str, Advice]] = []  # By role, after each sample.
        self._startup, self._acts = startup, acts
        self._sampler, self._orders = Sampler(), count()
        self._starting: dict[str, list[int]] = defaultdict(list)
        timeline = simulation.timeline
        for number in range(int(simulation.workload.seconds / SAMPLE_SECONDS)):
            timeline.at(timeline.now + number * SAMPLE_SECONDS, self._step)

    def _step(self):
        totals = {
            replica.name: msgspec.json.decode(
                msgspec.json.encode(replica.router.demand()), type=Demand
            )
            for replica in self.simulation.replicas
        }
        self._sampler.note(totals, SAMPLE_SECONDS, None)
        pools = self._sampler.pools(self.simulation.workers.values())
        autoscalers = [
            Autoscaler(id="", host="", model="", role=role, startup_seconds=[self._startup])
            for role in pools[""]
        ]
        step(self.memory, self._sampler.sample("", pools, autoscalers))
        self.advice.append({})
        for role, workers in pools[""].items():
            advice = self.memory.advice(role, len(workers), len(self._starting[role]))
            self.advice[-1][role] = advice
            if self._acts:
                self._act(role, advice.desired, [worker.id for worker in workers])

    def _act(self, role: str, desired: int, serving: list[str]):
        starting, timeline = self._starting[role], self.simulation.timeline
        del starting[max(0, desired - len(serving)) :]
        while len(serving) + len(starting) < desired:
            starting.append(order := next(self._orders))
            timeline.at(timeline.now + self._startup, partial(self._join, role, order))
        for worker_id in serving[desired:]:
            self.simulation.drain_worker(worker_id)

    def _join(self, role: str, order: int):
        if order in self._starting[role]:
            self._starting[role].remove(order)
            self.simulation.add_worker(None if role == ANY_ROLE else Role(role))
