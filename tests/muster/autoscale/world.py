"""A pool in virtual time: instances, their workers, and the jobs that a decision asks for."""

from itertools import count

from msgspec.structs import replace

from controlplane.planning.plan import Advice
from controlplane.workers import Role, State, Worker
from muster.autoscale import phases
from muster.autoscale.drivers.driver import Survey
from muster.autoscale.ledger import Instance, Ledger, Phase
from muster.autoscale.phases import Books, Job, Outcome, Situation
from muster.autoscale.pools import Bounds, Pool
from muster.autoscale.sizing import decide

POOL = Pool("m", "aggregated")


def worker(name, role=Role.AGGREGATED, **fields):
    return Worker(**{"id": name, "url": f"http://{name}:1", "role": role, "model": "m"} | fields)


class World:
    """Each worker has its instance's name for an id. A job takes one step of one second."""

    def __init__(self, serving=1, least=1, most=8):
        self.bounds, self.desired = Bounds(least, most), serving
        self.now = self.acting_since = 1000.0
        self.ledger = Ledger()
        self._names = (f"w{number}" for number in count(1))
        self.running = {next(self._names) for _ in range(serving)}
        self.workers = {name: worker(name) for name in sorted(self.running)}
        self.startup, self.drain_time = 10, 3
        self.failing = set()  # Jobs.
        self.new_worker = worker
        self.recognises = True
        self.parked_urls = set()
        self.due = {}  # When each instance's worker next changes by itself.
        self.started, self.stopped, self.log = [], [], []
        self._outcomes = []

    def run(self, seconds=1):
        for _ in range(seconds):
            self.step()
        return self

    def restart_autoscaler(self):
        self._outcomes, self.acting_since = [], self.now + 1

    def serving(self):
        return sorted(w.id for w in self.workers.values() if w.state is State.SERVING)

    def set_state(self, name, state):
        self.workers[name] = replace(self.workers[name], state=state)
        self.due.pop(name, None)

    def step(self):
        self.now += 1
        for name in [name for name, time in self.due.items() if time <= self.now]:
            del self.due[name]
            if name in self.workers:
                self.set_state(name, State.PARKED)
            else:
                self.workers[name] = self.new_worker(name)
        books = Books(self.ledger, self.now)
        while self._outcomes:
            phases.record(books, self._outcomes.pop())
        self.decision = decision = decide(books.ledger, self._situation())
        self.ledger = decision.ledger
        self.log += [text for _, text in books.notes + decision.notes]
        jobs = dict(decision.jobs)
        for _ in range(decision.starts):
            name, strangers = next(self._names), phases.strangers(self.ledger, self._situation())
            self.ledger.instances[name] = Instance(
                name=name, phase=Phase.STARTING, since=self.now, strangers=len(strangers)
            )
            jobs[name] = Job.START
        for name, job in jobs.items():
            if job is Job.START:
                self.started.append((self.now, name))
            if job not in self.failing:
                self._do(name, job)
            self._outcomes.append(Outcome(name, job, "refused" if job in self.failing else None))

    def _situation(self):
        ours = self.running & self.workers.keys() if self.recognises else {"w1"}
        return Situation(
            pool=POOL,
            bounds=self.bounds,
            now=self.now,
            acting_since=self.acting_since,
            advice=self.desired and Advice(len(self.serving()), self.desired, "because"),
            workers=dict(self.workers),
            survey=Survey({name: name for name in sorted(ours)}),
            parked_urls=self.parked_urls,
        )

    def _do(self, name, job):
        if job is Job.START:
            self.running.add(name)
            self.due[name] = self.now + self.startup
        elif job is Job.DRAIN and self.workers[name].state is State.SERVING:
            self.set_state(name, State.DRAINING)
            self.due[name] = self.now + self.drain_time
        elif job is Job.UNDRAIN:
            self.set_state(name, State.SERVING)
        elif job is Job.STOP:
            gone = self.workers.pop(name, None)
            assert gone is None or gone.state is State.PARKED, f"{name} was stopped undrained"
            self.running.discard(name)
            self.due.pop(name, None)
            self.stopped.append(name)
