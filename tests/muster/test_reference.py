"""docs/configuration.md keeps in step with the command line."""

from muster.commands import proxy
from muster.config import spellings, trtllm
from tests.muster.reference import PAGE, current_page


def test_the_flag_tables_are_current():
    assert PAGE.read_text() == current_page(), "run `make docs`"


def test_every_key_that_stands_for_a_flag_is_described():
    policy_keys = [key for keys in trtllm.POLICY_KEYS.values() for key in keys]
    keys = [
        *trtllm.DISAGG_FLAGS,
        *trtllm.METADATA_FLAGS,
        *trtllm.CREDENTIALS,
        *trtllm.TOKENIZER_KEYS,
    ]
    page = PAGE.read_text()
    assert [key for key in keys + policy_keys if f"`{key}`" not in page] == []


def test_other_routers_spellings_lead_to_flags_and_hide_none():
    ours = {name for option in proxy.command.params for name in option.opts}
    assert {flag.partition("=")[0] for flag in spellings.SYNONYMS.values()} <= ours
    assert not ours & {*spellings.SYNONYMS, *spellings.IMPLIED, *spellings.IGNORED}
