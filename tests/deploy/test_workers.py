"""How workers.py shares out a host's GPUs and ports. tests/compose runs it."""

import random

import pytest

from deploy.compose import workers
from deploy.compose.workers import Refusal

SETTINGS = workers.DEFAULTS | {"NODE_ADDRESS": "10.0.0.11"}


def place(*wishes, name="", present=(), usable=range(8), **settings):
    return workers.place(list(wishes), name, SETTINGS | settings, tuple(usable), list(present))


def test_ports_and_the_parallel_size_follow_from_the_gpus():
    _, decode = place("Context:0", "generation:7, 4-6")
    variables = workers.variables_of(decode)

    assert (decode.name, decode.project) == ("", "muster-worker-gpu4")
    assert [variables[f"WORKER_{name}"] for name in ("ROLE", "GPUS")] == ["decode", "4,5,6,7"]
    assert [variables[name] for name in ("TP", "ENGINE_PORT", "AGENT_PORT")] == [
        "4",
        "17400",
        "17401",
    ]


def test_a_role_alone_takes_the_first_gpus_that_nobody_has_or_names():
    present = place("any:1")
    placed = place(
        "decode", "prefill", "any:0", present=present, usable=range(7), TP="2", PREFILL_TP="3"
    )
    assert {w.role: w.gpus for w in placed} == {"any": (0,), "decode": (2, 3), "prefill": (4, 5, 6)}


def test_a_worker_that_is_there_is_known_by_its_gpus_or_its_name():
    present = place("decode:2,3", name="mine")
    assert place("decode:2-3", present=present) == present
    assert place("decode", name="mine", present=present) == present
    assert place("decode", present=present) != present


@pytest.mark.parametrize(
    ("wishes", "options", "error"),
    [
        (["decoder:0"], {}, "'decoder:0' is not ROLE or ROLE:GPUS"),
        (["decode:0", "1"], {}, "'1' is not ROLE or ROLE:GPUS"),
        (["decode:"], {}, "'' is not GPUs' numbers"),
        (["decode:3-2"], {}, "'3-2' is not GPUs' numbers"),
        (["decode:GPU-8f1c"], {}, "is not GPUs' numbers"),
        (["decode:0-2,2"], {}, "names a GPU twice"),
        (["decode:8"], {}, "there is no GPU 8: workers here may use 0,1,2,3,4,5,6,7"),
        (
            ["decode:0,1", "prefill:1"],
            {},
            r"GPU 1 is also asked for by a worker \(decode on GPU 0,1",
        ),
        (["decode:0", "decode:0"], {}, "GPU 0 is also asked for"),
        (["prefill:6,7"], {}, r"GPU 6 is taken by old \(decode on GPU 6,7\)"),
        (["decode:7"], {}, "GPU 7 is taken by old"),
        (["prefill"], {"name": "old"}, "the name is taken by old"),
        (["decode"] * 2, {"TP": "4"}, r"needs 4 GPU\(s\), and the host has 2 free"),
        (["decode"], {"DECODE_TP": "0"}, "DECODE_TP is '0'"),
        (["decode:5"], {"FIRST_PORT": "65000"}, "lower FIRST_PORT"),
    ],
)
def test_a_mistake_is_named(wishes, options, error):
    with pytest.raises(Refusal, match=error):
        place(*wishes, present=place("decode:6,7", name="old"), **options)


@pytest.mark.parametrize("seed", range(20))
def test_workers_that_come_and_go_never_share_a_gpu_or_a_port(seed):
    chance, present = random.Random(seed), []
    for _ in range(40):
        gpus = workers.joined(chance.sample(range(16), chance.choice([1, 2, 4, 8])))
        wish = chance.choice(workers.ROLES) + chance.choice(["", f":{gpus}"])
        try:
            placed = place(wish, present=present, usable=range(16), TP=chance.choice("124"))
            present += [worker for worker in placed if worker not in present]
        except Refusal:
            present.remove(chance.choice(present))
        taken = [gpu for worker in present for gpu in worker.gpus]
        for worker in present:
            for name, port in workers.variables_of(worker).items():
                by_rank = name.startswith(("SIDE_CHANNEL", "KV_"))
                if name.endswith("_PORT"):
                    taken += range(int(port), int(port) + (len(worker.gpus) if by_rank else 1))
        assert len(taken) == len(set(taken))
