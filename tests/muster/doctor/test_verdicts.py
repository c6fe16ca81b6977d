"""Pairs and blame, on clusters of every small shape."""

import random

import pytest

from controlplane.workers import Role, Worker
from muster.doctor.examination import Examination
from muster.doctor.findings import Check, Problem, Result, fault, ok
from muster.doctor.pairs import first_pairs, second_pairs
from muster.doctor.verdicts import Verdicts


def cluster_of(prefills: int, decodes: int) -> list[Worker]:
    roles = [Role.PREFILL] * prefills + [Role.DECODE] * decodes
    return [Worker(id=f"w{n}", url=f"http://w{n}", role=role) for n, role in enumerate(roles)]


def results(workers, exams, check) -> list[Result]:
    verdicts = Verdicts(exams)
    return [verdicts.of(worker)[check].result for worker in workers]


@pytest.mark.parametrize("seed", range(100))
def test_one_broken_worker_is_blamed_alone_wherever_another_pair_can_tell(seed):
    chance = random.Random(seed)
    prefills, decodes = chance.randint(1, 6), chance.randint(1, 6)
    workers = cluster_of(prefills, decodes)
    chance.shuffle(workers)
    broken = chance.choice(workers)

    def examine(pair):
        finding = fault(Problem.TRANSFER_FAILS, "") if broken in pair else ok("")
        return Examination(pair, {Check.HAND_OFF: finding})

    first = first_pairs(workers)
    assert len(first) == max(prefills, decodes)
    exams = list(map(examine, first))
    exams += map(examine, second_pairs(workers, first, Verdicts(exams)))
    found = dict(zip((w.id for w in workers), results(workers, exams, Check.HAND_OFF), strict=True))
    assert found.pop(broken.id) is Result.FAULT
    if len(workers) == 2:
        assert set(found.values()) == {Result.FAULT}
    else:
        is_the_only_one = sum(worker.role is broken.role for worker in workers) == 1
        assert set(found.values()) == {Result.SKIPPED if is_the_only_one else Result.OK}


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        (["abcde", "abcde", "vwxyz"], "ok ok fault"),
        (["vwxyz", "abcde"], "fault fault"),
        (["abcde", "abcde", "vwxyz", "vwxyz", "lmnop"], "fault fault fault fault fault"),
        (["abcde", "abcdz", "vwxde"], "ok ok ok"),  # Rounding tips some answers.
    ],
)
def test_texts_are_judged_by_the_majority(answers, expected):
    workers = cluster_of(len(answers), 0)
    pairs = zip(workers, answers, strict=True)
    exams = [Examination((worker,), texts=tuple(texts)) for worker, texts in pairs]
    assert results(workers, exams, Check.GREEDY_TEXT) == expected.split()


def test_a_worker_that_renders_chats_unlike_its_peers_is_found():
    workers = cluster_of(3, 0)
    counts = zip(workers, (30, 45, 30), strict=True)
    counted = {Check.TOKEN_COUNTS: ok("")}
    exams = [Examination((worker,), counted, chat_tokens=count) for worker, count in counts]
    assert results(workers, exams, Check.TOKEN_COUNTS) == ["ok", "fault", "ok"]
