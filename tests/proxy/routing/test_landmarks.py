from random import Random

import numpy as np

from proxy.routing.landmarks import HOLDERS_PER_LANDMARK, LANDMARK_MASK, MIN_PLACES, PrefixIndex


def landmarks(random, count):
    return np.array([random.getrandbits(64) & ~LANDMARK_MASK for _ in range(count)], np.uint64)


def test_nearly_every_holder_is_listed_as_the_table_grows_and_none_once_removed():
    random, index = Random(0), PrefixIndex()
    pairs = {(f"c{n}", f"g{n}"): landmarks(random, MIN_PLACES // 12) for n in range(8)}
    for pair, keys in pairs.items():
        for owner in pair:
            index.join(owner)
            index.add_stored(keys, owner)
    found = [
        (set(pair), set(index.likely_holders([key])))
        for pair, keys in pairs.items()
        for key in keys.tolist()
    ]
    assert all(listed <= pair for pair, listed in found)
    assert sum(listed == pair for pair, listed in found) > 0.97 * len(found)
    for (prefill, decode), keys in pairs.items():
        index.remove_stored(keys, prefill)
        index.leave(prefill)
        assert {each for key in keys.tolist() for each in index.likely_holders([key])} == {decode}


def test_a_prefix_that_every_rank_holds_lists_a_few_and_takes_little_room():
    index, keys = PrefixIndex(), landmarks(Random(0), 10)
    for owner in range(500):
        index.join(owner)
        index.add_stored(keys, owner)
    assert len(index.likely_holders(keys.tolist()[:1])) == HOLDERS_PER_LANDMARK
    assert len(index._keys) == MIN_PLACES


def test_keys_that_all_want_one_row_do_no_harm():
    index, keys = PrefixIndex(), np.arange(100, dtype=np.uint64).repeat(2) << np.uint64(40)
    index.join("a")
    index.add_stored(keys, "a")
    index.remove_stored(keys, "a")
    index.leave("a")
    assert not index.likely_holders(keys.tolist())
