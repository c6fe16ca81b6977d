"""What can befall a cluster. Each blow returns once the cluster is whole again.

Blows to workers come one after another, and so do blows to the control plane, but the two kinds
overlap. So a role never loses its last worker, and etcd never loses its quorum. Floods count as
blows to the control plane.
"""

import random
import socket
import subprocess
import threading
import time
from collections import Counter
from contextlib import nullcontext

from controlplane.registry.membership import GRACE
from controlplane.registry.registration import LEASE_TTL
from devengine.simulated import expected_text
from tests.chaos import floods
from tests.chaos.load import Load
from tests.harness import Cluster, Service, Worker, muster, wait_until
from tests.harness.firewall import Firewall
from tests.proxy.streams import finish_stream, open_request

RECOVERY_TIMEOUT = 90.0
LULL = 1.0  # Between blows, so that a worker that has returned has streams to lose.
SECONDS_PER_TOKEN = 0.02
PREEMPTION_SECONDS = 15
YOUNG = 0.15  # The shortest turn takes four times as long.

ECHOED = "Say this again"  # A stream that echoes its prompt is lost if it is cut.


class Blows:
    def __init__(
        self,
        cluster: Cluster,
        monitors: dict[Service, Firewall],
        load: Load,
        dice: random.Random,
        workers_at_peace: threading.Lock,
    ):
        """Whoever holds `workers_at_peace` keeps blows to workers from being struck."""
        self._cluster = cluster
        self._monitors = monitors
        self._load = load
        self._dice = dice
        self._workers_at_peace = workers_at_peace
        self.kills: dict[float, str] = {}  # When engines were killed, and their workers' ids.
        self.freezes: dict[float, str] = {}

    def strike(self, blows, enough) -> Counter:
        """Whole rounds of `blows`, each in a new order, until `enough` says so."""
        struck = Counter()
        while not (struck and enough()):
            for blow in self._dice.sample(blows, len(blows)):
                print(time.strftime("%X"), blow.__name__, flush=True)
                with nullcontext() if blow in self.TO_CONTROL else self._workers_at_peace:
                    blow(self)
                struck[blow.__name__] += 1
                time.sleep(LULL)
        return struck

    # Workers

    def kill_engine(self):
        for worker in self._one_of_each_role():
            self.kills[time.monotonic()] = self._id_of(worker)
            worker.process.kill()
            self._await_gone(worker)
            worker.process.start()
            self._await_back(worker)

    def kill_host(self):
        for worker in self._one_of_each_role():
            worker_id = self._id_of(worker)
            worker.agent.process.kill()
            self.kills[time.monotonic()] = worker_id
            worker.process.kill()
            self._await_gone(worker)
            worker.process.start()
            worker.agent.process.start()
            self._await_back(worker)

    def freeze_host(self):
        for worker in self._one_of_each_role():
            self.freezes[time.monotonic()] = self._id_of(worker)
            worker.agent.process.freeze()
            worker.process.freeze()
            self._await_gone(worker)
            worker.process.thaw()
            worker.agent.process.thaw()
            self._await_back(worker)

    def kill_agent(self):
        worker = self._worker()
        worker.agent.process.kill()
        worker.agent.process.start()
        self._await_back(worker)

    def kill_agent_under_long_streams(self):
        """It stays dead until the proxies have given up on it."""
        worker, seconds = self._worker("generation"), LEASE_TTL + GRACE + 10
        sockets = self._unmovable_streams_on(worker, tokens := int(seconds / SECONDS_PER_TOKEN))
        worker.agent.process.kill()
        self._await_gone(worker, timeout=2 * seconds)
        assert worker.stats()["open"], "its streams should have outlasted it"
        self._finish(sockets, tokens)
        worker.agent.process.start()
        self._await_back(worker)

    def preempt_streams(self):
        worker = self._worker("generation")
        worker.inject(stall_after=300)  # Only the streams below are that long.
        sockets = self._unmovable_streams_on(worker, 320)
        with open_request(
            self._cluster.proxies[0], "Hello", stream=True, max_tokens=320
        ) as movable:
            time.sleep(300 * SECONDS_PER_TOKEN + PREEMPTION_SECONDS)
            assert self._status(worker)["last_fault"] != "fell silent"
            worker.inject()
            assert finish_stream(movable).text() == expected_text("Hello", 320)
        self._finish(sockets, 320)

    def wedge_worker(self):
        """It takes requests and answers none, with a green `/health`, until all have left it."""
        worker = self._worker()
        worker.inject(stall_after=0)
        wait_until(lambda: self._status(worker)["requests"], timeout=RECOVERY_TIMEOUT)
        wait_until(
            lambda: (seen := self._status(worker))["breaker"] == "open" and not seen["requests"],
            "requests to leave a wedged worker",
            timeout=RECOVERY_TIMEOUT,
        )
        assert worker.get("/health").is_success
        worker.inject()

    def stop_agent(self):
        worker = self._worker()
        assert worker.agent.process.terminate(RECOVERY_TIMEOUT) == 0
        worker.agent.process.start()
        self._await_back(worker)

    def drain(self):
        worker = self._worker()
        self._operate("drain", worker)
        wait_until(lambda: worker.stats()["open"] == 0, "a parked worker to be idle", timeout=2)
        self._operate("undrain", worker)
        self._await_back(worker)

    # The control plane

    def kill_etcd_leader(self):
        etcd = self._cluster.etcd
        etcd.stop(leader := etcd.leader())
        self._let_it_hurt()
        etcd.start(leader)

    def freeze_etcd_member(self):
        etcd, member = self._cluster.etcd, self._dice.randrange(3)
        etcd.freeze(member)
        self._let_it_hurt()
        etcd.thaw(member)

    def fill_etcd(self):
        with self._workers_at_peace:  # None could register or be drained meanwhile.
            self._cluster.etcd.fill()
            wait_until(lambda: "space exceeded" in (self._state()["store_error"] or ""))
            self._let_it_hurt()
            self._cluster.etcd.make_room()

    def cut_off_monitor(self):
        """A firewall comes between the leader and every worker. Nobody may be evicted for it."""
        with self._workers_at_peace:
            leader = wait_until(self._leader, "a monitor to lead", timeout=RECOVERY_TIMEOUT)
            firewall, known = self._monitors[leader], self._cluster.proxies[0].worker_ids()
            self._dice.choice([firewall.reject, firewall.drop])(*self._cluster.workers)
            wait_until(lambda: leader.get("/health").json()["trouble"], timeout=RECOVERY_TIMEOUT)
            self._let_it_hurt()
            assert self._cluster.proxies[0].worker_ids() == known
            firewall.open()

    def kill_monitor(self):
        monitor = self._dice.choice(list(self._monitors))
        monitor.process.kill()
        self._let_it_hurt()
        monitor.process.start()
        monitor.wait_healthy(RECOVERY_TIMEOUT)

    def freeze_monitor(self):
        monitor = self._dice.choice(list(self._monitors))
        monitor.process.freeze()
        self._let_it_hurt()
        monitor.process.thaw()

    def restart_proxy(self):
        proxy = self._dice.choice(self._cluster.proxies[1:])  # The first is watched for leaks.
        assert proxy.process.terminate(RECOVERY_TIMEOUT) == 0
        proxy.process.start()
        proxy.wait_healthy(RECOVERY_TIMEOUT)

    def flood_with_large_requests(self):
        floods.large(self._cluster.proxies[0])

    def flood_with_refused_requests(self):
        floods.refused(self._cluster.proxies[0])

    def flood_with_stalled_requests(self):
        floods.stalled(self._cluster.proxies[0])

    TO_WORKERS = (kill_engine, kill_host, freeze_host, kill_agent, stop_agent, drain)
    # Each takes half a minute or more on default settings, so the test suite has them in small.
    SLOW = (kill_agent_under_long_streams, preempt_streams, wedge_worker)
    TO_CONTROL = (
        *(kill_etcd_leader, freeze_etcd_member, fill_etcd),
        *(cut_off_monitor, kill_monitor, freeze_monitor, restart_proxy),
        *(flood_with_large_requests, flood_with_refused_requests, flood_with_stalled_requests),
    )

    def _workers(self, role: str) -> list[Worker]:
        workers = self._cluster.workers
        return [w for w in workers if w.record["server_role"].startswith(role.upper())]

    def _worker(self, role="") -> Worker:
        return self._dice.choice(self._workers(role))

    def _one_of_each_role(self):
        """The generation worker has streams to lose at that moment, and a turn among them."""
        candidates = self._workers("generation")
        self._dice.shuffle(candidates)
        ids = {worker: self._id_of(worker) for worker in candidates}

        def is_busy(worker):
            is_young = self._load.turn_begun.get(ids[worker], 0) > time.monotonic() - YOUNG
            return is_young and worker.stats()["open"] > 2

        yield wait_until(
            lambda: next(filter(is_busy, candidates), None), "a generation worker to be busy"
        )
        yield self._worker("context")

    def _leader(self) -> Service | None:
        return next((m for m in self._monitors if m.get("/health").json()["leading"]), None)

    def _state(self) -> dict:
        return self._cluster.proxies[0].state()

    def _id_of(self, worker: Worker) -> str:
        return worker.agent.get("/health").raise_for_status().json()["worker"]

    def _status(self, worker: Worker) -> dict:
        return self._state()["routing"]["workers"][self._id_of(worker)]

    def _unmovable_streams_on(self, worker: Worker, tokens: int) -> list:
        """Two of them. Routing cannot be steered, so those that go elsewhere are closed."""
        sockets, route = [], f"generation={self._id_of(worker)};".encode()

        def open_another():
            fields = {"stream": True, "echo": True, "max_tokens": tokens}
            sock = open_request(self._cluster.proxies[0], ECHOED, **fields)
            (sockets if route in sock.recv(4096, socket.MSG_PEEK) else strays).append(sock)
            return len(sockets) == 2

        strays = []  # Kept open meanwhile, so that their load steers the next ones away.
        wait_until(open_another, "streams to reach the chosen worker", timeout=RECOVERY_TIMEOUT)
        for sock in strays:
            sock.close()
        return sockets

    def _finish(self, sockets: list, tokens: int):
        for streamed in map(finish_stream, sockets):
            text = streamed.text().removeprefix(ECHOED)  # Only the devengine's vLLM does echo.
            assert (text, streamed.error) == (expected_text(ECHOED, tokens), None)

    def _let_it_hurt(self):
        time.sleep(
            self._dice.uniform(2, 12)
        )  # The length of the outage, on either side of a lease.

    def _operate(self, verb: str, worker: Worker):
        command = muster(verb, worker.url, "--etcd", self._cluster.etcd.url)
        done = subprocess.run(command, capture_output=True, text=True, timeout=RECOVERY_TIMEOUT)
        assert done.returncode == 0, done.stdout + done.stderr

    def _is_routed_to(self, worker: Worker) -> bool:
        pools = self._cluster.proxies[0].get("/cluster_info").json()["current_workers"]
        return any(entry["port"] == worker.port for pool in pools.values() for entry in pool)

    def _await_gone(self, worker: Worker, timeout=RECOVERY_TIMEOUT):
        wait_until(lambda: not self._is_routed_to(worker), timeout=timeout)

    def _await_back(self, worker: Worker):
        worker.agent.wait_healthy(RECOVERY_TIMEOUT)
        wait_until(lambda: self._is_routed_to(worker), timeout=RECOVERY_TIMEOUT)
