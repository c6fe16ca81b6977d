"""The rules of membership, on the pure view."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from controlplane.registry import records
from controlplane.registry.records import Eviction, Leader, StateRecord
from controlplane.registry.roster import Roster
from controlplane.registry.view import Departure
from controlplane.store import Changes, Entry
from controlplane.workers import Replica, Role, State, Worker
from tests.controlplane.props import Follower, stock_record


class Scene:
    """A store's contents, a roster that watches them, and a follower of that roster."""

    def __init__(self):
        self.entries, self.revision = {}, 0
        self.roster, self.follower = Roster(), Follower()
        self.write({"muster/epoch": (b"first", 0)})

    def write(self, writes, watched=True):
        self.revision += 1
        for key, put in writes.items():
            old = self.entries.pop(key, None)
            if put:
                self.entries[key] = Entry(*put, old.created if old else self.revision)
        if watched:
            self._tell(Changes(self.revision, {key: self.entries.get(key) for key in writes}))

    def relist(self):
        self._tell(Changes(self.revision, dict(self.entries), complete=True))

    def wipe(self):
        self.entries, self.revision = {}, 0
        self.relist()

    def _tell(self, changes):
        self.update = self.roster.apply(changes)
        self.follower(self.update)

    @property
    def ids(self):
        return set(self.follower.workers)


def agent(worker_id, port=1):
    worker = Worker(id=worker_id, url=f"http://127.0.0.1:{port}", role=Role.PREFILL)
    return {f"trtllm/{worker_id}": (records.encode_worker(worker), 7)}


def stock(worker_id, port=1):
    return {f"trtllm/{worker_id}": (stock_record(f"http://localhost:{port}"), 0)}


def gone(worker_id):
    return {f"trtllm/{worker_id}": None}


def left(worker_id):
    return gone(worker_id) | {f"muster/left/trtllm/{worker_id}": (records.LEAVE_NOTICE, 7)}


def evicted(worker_id):
    record = stock_record("http://localhost:1").decode()
    eviction = Eviction(key=f"trtllm/{worker_id}", record=record, reason="dead", time=0)
    return {f"muster/evicted/{worker_id}": (records.encode(eviction), 0)}


def marked(worker_id, state):
    return {f"muster/states/{worker_id}": (records.encode(StateRecord(state)), 0)}


def leader(url):
    return {"muster/leader": (records.encode(Leader(id="m", url=url)), 7)}


@pytest.fixture
def scene():
    return Scene()


def test_a_restart_at_the_same_address_replaces_the_worker_and_outlives_the_old_key(scene):
    scene.write(agent("old"))
    scene.write(agent("new"))
    scene.write(gone("old"))

    assert scene.ids == {"new"}
    assert scene.follower.departures == [("old", Departure.REPLACED)]
    assert not scene.roster.suspects


def test_an_agent_outranks_a_later_stock_key_even_while_its_own_has_vanished(scene):
    scene.write(agent("agent"))
    scene.write(stock("stock"))
    scene.write(gone("agent"))
    assert scene.ids == {"agent"}

    scene.write(left("agent"))
    assert scene.ids == {"stock"}


def test_a_leased_key_that_goes_and_returns_is_never_noticed(scene):
    scene.write(agent("w"))
    scene.write(gone("w"))
    assert scene.ids == {"w"}
    assert set(scene.roster.suspects) == {"trtllm/w"}

    scene.write(agent("w"))
    assert (scene.update.workers, scene.follower.departures) == ((), [])
    assert not scene.roster.suspects


def test_a_suspect_that_is_given_up_has_vanished(scene):
    scene.write(agent("w"))
    scene.write(gone("w"))
    assert scene.roster.give_up("trtllm/w").departures == {"w": Departure.VANISHED}


def test_a_watched_delete_of_a_stock_key_acts_at_once(scene):
    scene.write(stock("w"))
    scene.write(gone("w"))
    assert scene.update.departures == {"w": Departure.LEFT}


def test_a_stock_key_missing_from_a_listing_is_a_suspect_and_is_not_to_be_written_back(scene):
    scene.write(stock("w"))
    scene.write(gone("w"), watched=False)
    scene.relist()

    assert scene.ids == {"w"}
    assert not scene.roster.store_copy.lost


@pytest.mark.parametrize("wipe", [Scene.wipe, lambda s: s.write(dict.fromkeys(s.entries))])
def test_a_wipe_changes_no_worker_and_leaves_the_ownerless_keys_to_be_written_back(scene, wipe):
    scene.write(stock("s", 1) | agent("a", 2) | marked("s", State.PARKED))
    before = dict(scene.follower.workers)

    wipe(scene)

    assert scene.follower.workers == before
    assert set(scene.roster.store_copy.lost) == {"trtllm/s", "muster/states/s"}


@pytest.mark.parametrize("watched", [True, False])
@pytest.mark.parametrize(
    ("writes", "departure"),
    [(left("w"), Departure.LEFT), (gone("w") | evicted("w"), Departure.EVICTED)],
)
def test_a_notice_drops_a_worker_at_once_even_if_first_seen_in_a_listing(
    scene, writes, departure, watched
):
    scene.write(agent("w"))
    scene.write(writes, watched)
    scene.relist()
    assert scene.follower.departures == [("w", departure)]


def test_an_eviction_that_arrives_in_two_halves_still_ends_as_an_eviction(scene):
    scene.write(stock("w"))
    scene.write(gone("w"))
    scene.write(evicted("w"))
    assert scene.follower.departures[-1] == ("w", Departure.EVICTED)


def test_an_evicted_worker_that_writes_its_key_again_stays_out_until_the_notice_goes(scene):
    scene.write(evicted("w"))
    scene.write(stock("w"))
    assert scene.ids == set()

    scene.write({"muster/evicted/w": None})
    assert scene.ids == {"w"}


def test_a_malformed_value_is_logged_once_and_does_not_take_others_with_it(scene, caplog):
    kinds = ["trtllm/", "muster/proxies/", "muster/evicted/", "muster/states/"]
    scene.write({f"{kind}bad": (b"{", 0) for kind in kinds} | agent("good"))
    scene.relist()

    assert scene.ids == {"good"}
    assert [record.args[0] for record in caplog.records] == [f"{kind}bad" for kind in kinds]


def test_agentless_workers_get_the_leaders_feed_and_keep_it_between_leaders(scene):
    scene.write(stock("s/1", 1) | agent("a", 2) | leader("http://one"))
    scene.write({"muster/leader": None})
    assert scene.follower.workers["s/1"].feed_url == "http://one/feeds/cache/s%2F1"

    scene.write(leader("http://two"))
    assert [w.feed_url for w in scene.update.workers] == ["http://two/feeds/cache/s%2F1"]


def test_a_replica_outlasts_a_wipe_but_not_its_own_notice(scene):
    replica = Replica(id="p", url="http://p", admin_url="http://p:1")
    scene.write({"muster/proxies/p": (records.encode(replica), 7)})
    scene.wipe()
    assert scene.follower.replicas == {"p"}

    scene.write({"muster/left/muster/proxies/p": (records.LEAVE_NOTICE, 7)})
    assert scene.follower.replicas == set()


IDS = st.sampled_from("abcd")
PORTS = st.sampled_from([1, 2])
WRITES = st.one_of(
    st.builds(agent, IDS, PORTS),
    st.builds(stock, IDS, PORTS),
    *(st.builds(write, IDS) for write in (gone, left, evicted)),
    IDS.map(lambda id_: {f"muster/evicted/{id_}": None}),
    IDS.map(lambda id_: {f"trtllm/{id_}": (b"junk", 0)}),
    st.builds(marked, IDS, st.sampled_from(State)),
)
TRANSACTIONS = st.tuples(WRITES, WRITES | st.just({})).map(lambda pair: pair[0] | pair[1])


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.tuples(TRANSACTIONS, st.booleans()), max_size=20))
def test_after_any_history_a_follower_matches_one_that_has_just_started(history):
    scene = Scene()
    for writes, watched in history:
        scene.write(writes, watched)
        if not watched:
            scene.relist()
        assert scene.follower.workers == scene.roster.workers
        ports = [worker.url[-1] for worker in scene.roster.workers.values()]
        assert len(ports) == len(set(ports))

    for key in list(scene.roster.suspects):
        scene.follower(scene.roster.give_up(key))

    fresh = Roster()
    fresh.apply(Changes(scene.revision, scene.entries, complete=True))
    assert scene.follower.workers == fresh.workers
