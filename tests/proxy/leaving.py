"""Gives a worker its notice in the middle of an answer."""

from contextlib import suppress

from tests.harness import wait_until
from tests.harness.scrapes import Scrape


def set_state(cluster, proxy, worker, state, within=None):
    """As `muster drain` and `undrain` do for a worker without an agent."""
    record = {"schema": 1, "state": state, "drain_within": within}
    cluster.etcd.put(f"muster/states/{worker.id}", record)
    revision = cluster.etcd.revision()
    wait_until(lambda: proxy.state()["revision"] >= revision)


def requests_on(proxy, worker) -> int:
    return proxy.state()["routing"]["workers"][worker.id]["requests"]


def total(proxy, counter: str) -> float:
    return Scrape(proxy.admin).total(f"muster_proxy_{counter}_total")


class Notice:
    """Two workers that can decode. `cutter` stands before the one that will have to leave."""

    def __init__(self, cluster, proxy, cutter, leaving, other):
        self.cluster, self.proxy, self.cutter = cluster, proxy, cutter
        self.leaving, self.other = leaving, other

    def set_state(self, worker, state, within=None):
        set_state(self.cluster, self.proxy, worker, state, within)

    def give(self, within=0):
        self.set_state(self.other, "serving")
        self.set_state(self.leaving, "draining", within)

    def until_moved(self):
        wait_until(lambda: not requests_on(self.proxy, self.leaving), "the move", timeout=20)

    def after(self, events, then=None, within=0):
        """Give it when the next stream has had so many events, and hold that up during `then`."""

        def give_notice():
            self.give(within)
            with suppress(TimeoutError):  # The stream then goes on, and the counts tell.
                (then or self.until_moved)()

        self.set_state(self.leaving, "serving")
        self.set_state(self.other, "parked")
        self.cutter.cut_after(events, instead=give_notice)
