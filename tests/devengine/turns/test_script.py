from array import array

import pytest

from devengine.simulated import TOKENIZER, expected_ids
from devengine.turns.oracle import expected_turn
from devengine.turns.script import Script, begun_turn
from devengine.turns.task import read_task
from tests.devengine.turns.test_workers import CHATS


@pytest.mark.parametrize("chat", CHATS)
def test_the_model_goes_on_from_every_part_of_a_turn(chat):
    turn = expected_turn(**CHATS[chat])
    assert TOKENIZER.encode(turn.raw).tolist() == turn.ids[:-1]
    task = read_task(CHATS[chat], thinks=bool(turn.reasoning), calls_tools=True)
    for cut in range(len(turn.ids)):
        prompt = array("I", turn.prompt_ids + turn.ids[:cut])
        script = Script(task, len(prompt), len(begun_turn(prompt)), restarts=False)
        assert expected_ids(prompt, script=script) == turn.ids[cut:]
