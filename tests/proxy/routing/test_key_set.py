from random import Random

import numpy as np
import pytest

from proxy.routing import key_set
from proxy.routing.key_set import BULK_KEYS, KeySet


@pytest.mark.parametrize("seed", range(10))
def test_it_behaves_as_a_set_whatever_is_repeated_or_absent(monkeypatch, seed):
    monkeypatch.setattr(key_set, "MAX_BUCKET_KEYS", 40)
    random, keyset, expected = Random(seed), KeySet(), set()
    others = [random.getrandbits(64) for _ in range(random.choice([5, 50, 400]))]
    universe = [0, 2**62, 2**63, 2**64 - 1, *others]
    for _ in range(40):
        sizes = random.choices([0, 1, 20, BULK_KEYS, 20 * BULK_KEYS], k=2)
        removed, added = (random.choices(universe, k=size) for size in sizes)
        keyset.change(np.array(removed, np.uint64), np.array(added, np.uint64))
        expected = expected.difference(removed).union(added)
        assert keyset.to_array().tolist() == sorted(expected)
        assert len(keyset) == len(expected)
        assert set(filter(keyset.holds, universe)) == expected
