import random

import pytest

from controlplane.registry import records
from controlplane.registry.records import Eviction
from controlplane.workers import Role, Worker


def worker_with(**fields):
    return Worker(id="w", url="http://h:1", role=Role.AGGREGATED, **fields)


def test_a_template_gives_way_before_any_name(caplog):
    adapters = tuple(f"adapter-{n}" for n in range(2000))
    fitting = worker_with(adapters=adapters, chat_template="{{ x }}")
    assert records.fitted(fitting) is fitting
    too_long = worker_with(adapters=adapters, chat_template="{{ x }}" * 5000)
    assert records.fitted(too_long) == worker_with(adapters=adapters)
    assert "lacks the chat template" in caplog.text


@pytest.mark.parametrize("seed", range(10))
def test_a_record_with_too_many_names_can_be_read_even_in_an_eviction_notice(seed, caplog):
    rng = random.Random(seed)
    names = tuple("".join(rng.choices('a"\\é\n', k=rng.randint(20, 90))) for _ in range(1500))
    cut = rng.randrange(800)
    fitted = records.fitted(worker_with(aliases=names[:cut], adapters=names[cut:]))
    kept = fitted.aliases + fitted.adapters
    assert kept == names[: -fitted.omitted_names]
    assert f"the last {fitted.omitted_names} of 1500 names" in caplog.text
    record = records.encode_worker(fitted).decode()
    notice = records.encode(Eviction(key="trtllm/w", record=record, reason="why " * 250, time=0))
    assert len(notice) > 0.9 * records.MAX_RECORD_BYTES
    assert (
        records.decode_worker("trtllm/w", records.decode(notice, Eviction).record.encode())
        == fitted
    )
