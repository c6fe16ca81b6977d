import json
import shutil

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from controlplane.capabilities import Engine
from controlplane.tokens.blocks import block_keys, pack_tokens, root_key
from devengine import SIMULATED_TOKENIZER
from devengine.simulated import prompt_ids
from proxy.prompts import ChatStyle, TokenizerUnavailable, Untokenizable, load_tokenizer, turns
from proxy.prompts.tokenizer import read_prompt
from tests.controlplane.tokens.chats import RandomChats

TOKENIZER = load_tokenizer(str(SIMULATED_TOKENIZER))
TOOLS = [{"type": "function", "function": {"name": "météo", "description": "<b> & co"}}]
TEXTS = st.lists(
    st.sampled_from([" river", "é世", "\n", " ", "<|im_start|>", "<|im_", "<|im_end|>", "x" * 20])
).map("".join)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["", "text", "user", "{"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["role", "content", "type", "tool_calls"]), inner)
    ),
    max_leaves=8,
)
FIELD_NAMES = ["messages", "prompt", "input_ids", "tools", "chat_template_kwargs", "cache_salt"]


def body(**fields):
    return {name: msgspec.Raw(json.dumps(value).encode()) for name, value in fields.items()}


def user(content):
    return {"role": "user", "content": content}


def image(data):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}


def with_template(folder, template):
    shutil.copy(SIMULATED_TOKENIZER / "tokenizer.json", folder)
    (folder / "tokenizer_config.json").write_text('{"eos_token": {"content": "<|im_end|>"}}')
    (folder / "chat_template.jinja").write_text(template)
    return load_tokenizer(str(folder))


async def rendered(tokenizer, **fields):
    return tokenizer.decode(await tokenizer.encode_prompt(body(**fields)), False)


async def test_a_chat_with_tools_parts_and_arguments_has_the_engines_tokens():
    call = {"function": {"name": "météo", "arguments": '{"city": "Oslo"}'}}
    messages = [
        user([{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "Rain"},
    ]
    fields = body(messages=messages, tools=TOOLS, chat_template_kwargs={"enable_thinking": True})
    expected = list(prompt_ids(messages, tools=TOOLS, enable_thinking=True))
    assert await TOKENIZER.encode_prompt(fields) == expected


@pytest.mark.parametrize("name", ["prompt", "text", "input_ids"])
def test_text_token_ids_and_a_batch_of_one_have_the_same_keys(name):
    text = " river" * 40
    ids = TOKENIZER.encode(text)
    for tokenizer, prompt in [(TOKENIZER, text), (TOKENIZER, [text]), (None, ids), (None, [ids])]:
        keys = read_prompt(body(**{name: prompt}), tokenizer).keys(16)
        assert keys == block_keys(pack_tokens(ids), 16) != []


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(TEXTS, min_size=1, max_size=5), st.sampled_from([None, "a", "b"]))
def test_remembered_turns_give_the_keys_of_the_whole_chat(texts, salt):
    for turn in range(1, len(texts) + 1):
        messages = [user(text) for text in texts[:turn]]
        ids = prompt_ids(messages)
        prompt = read_prompt(body(messages=messages, cache_salt=salt), TOKENIZER)
        assert prompt.tokens == len(ids)
        for size in (16, 24):
            assert prompt.keys(size) == block_keys(pack_tokens(ids[:-1]), size, root_key(salt=salt))


def test_the_next_turn_tokenizes_only_what_is_new_and_old_turns_are_forgotten(monkeypatch):
    encoded = []
    cache = turns.TurnCache(lambda text: encoded.append(text) or text.encode("utf-32-le"), "|")
    cache.extended([], ["", "one", "two"], 0)
    cache.extended([], ["", "one", "two", "three"], 0)
    assert encoded == ["", "|one", "|two", "|three"]
    monkeypatch.setattr(turns, "HALF_CACHE_TOKENS", 1000)
    for number in range(100):
        cache.extended([], f"|{number}".split("|"), 0)
    cache.extended([], ["", "one"], 0)
    assert encoded.count("|one") == 2


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.dictionaries(st.sampled_from(FIELD_NAMES), JSON), st.sampled_from([None, TOKENIZER]))
def test_no_body_is_too_malformed_to_route(fields, tokenizer):
    prompt = read_prompt(body(**fields), tokenizer)
    assert len(prompt.keys(16)) * 16 <= prompt.tokens


@pytest.mark.parametrize("raw", [b'"\\ud800"', b"[" * 5000 + b"]" * 5000, b'"\xff"', b"[1e999]"])
@pytest.mark.parametrize("name", ["prompt", "messages"])
def test_json_that_python_cannot_hold_is_routed_by_its_bytes(name, raw):
    assert read_prompt({name: msgspec.Raw(raw)}, TOKENIZER).tokens == len(raw) // 4


def test_without_a_tokenizer_a_follow_up_still_extends_its_chat():
    chat = [user("word " * 200)]
    before = read_prompt(body(messages=chat), None).keys(16)
    after = read_prompt(body(messages=[*chat, user("more")]), None).keys(16)
    assert after[: len(before)] == before != []
    assert read_prompt(body(messages=chat, tools=TOOLS), None).keys(16)[0] != before[0]


async def test_an_image_is_matched_by_its_content_and_not_counted_by_its_size():
    cat, dog = (body(messages=[user([image(letter * 10**6)])]) for letter in "cd")
    with pytest.raises(Untokenizable):
        await TOKENIZER.encode_prompt(cat)
    prompts = [read_prompt(fields, TOKENIZER) for fields in (cat, cat, dog)]
    assert prompts[0].keys(16) == prompts[1].keys(16) != prompts[2].keys(16)
    assert prompts[0].tokens < 2000


async def test_a_template_gets_what_engines_give_it(tmp_path):
    tokenizer = with_template(
        tmp_path,
        "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}"
        "{% for c in m.tool_calls %}{{ c.function.arguments.city }}{% endfor %}"
        "{{ eos_token }}{% endfor %}{{ '>' if add_generation_prompt }}",
    )
    call = {"function": {"name": "f", "arguments": '{"city": "Oslo"}'}}
    messages = [user([{"type": "text", "text": text} for text in "ab"]) | {"tool_calls": [call]}]
    assert await rendered(tokenizer, messages=messages) == "a\nbOslo<|im_end|>>"
    assert await rendered(tokenizer, messages=[user("so ")], continue_final_message=True) == "so "


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages.__class__.__mro__ }}",
        "{{ namespace().__class__.__mro__ }}",
        "{{ ''.strip.__self__.upper() }}",
        "{{ messages[0].clear() }}",
        "{% for m in messages %}{{ loop._iterator.real }}{% endfor %}",
        "{{ raise_exception(messages[0].content) }}",
    ],
)
async def test_a_template_is_sandboxed_and_its_errors_quote_no_prompt(tmp_path, template):
    with pytest.raises(Untokenizable) as error:
        await rendered(with_template(tmp_path, template), messages=[user("secret")])
    assert "secret" not in str(error.value)


async def test_a_clients_own_template_is_never_run():
    with pytest.raises(Untokenizable, match="chat_template"):
        await rendered(TOKENIZER, messages=[user("Hi")], chat_template="{{ 1 }}")


async def test_a_style_replaces_the_template_and_gives_it_default_arguments():
    style = ChatStyle(
        Engine.VLLM, "{{ messages[0].content }}{{ mood }}{{ eos_token }}", {"mood": "!"}
    )
    styled, chat = TOKENIZER.with_style(style), [user("Hi")]
    assert await rendered(styled, messages=chat) == "Hi!<|im_end|>"
    assert (
        await rendered(styled, messages=chat, chat_template_kwargs={"mood": "?"}) == "Hi?<|im_end|>"
    )
    assert await TOKENIZER.encode_prompt(body(messages=chat)) == list(prompt_ids(chat))


async def test_a_template_that_does_not_compile_costs_only_chats():
    tokenizer = load_tokenizer(str(SIMULATED_TOKENIZER), ChatStyle(Engine.VLLM, "{% for %}"))
    assert await rendered(tokenizer, prompt="Hi") == "Hi"
    assert "does not compile" in tokenizer.template_error
    with pytest.raises(Untokenizable, match="does not compile"):
        await rendered(tokenizer, messages=[user("Hi")])


async def test_a_models_broken_template_can_be_replaced(tmp_path):
    tokenizer = with_template(tmp_path, "{% break %}")
    with pytest.raises(Untokenizable):
        await rendered(tokenizer, messages=[user("Hi")])
    styled = tokenizer.with_style(ChatStyle(Engine.VLLM, "{{ eos_token }}"))
    assert await rendered(styled, messages=[user("Hi")]) == "<|im_end|>"


async def test_sglang_tokenizes_the_start_of_an_answer_apart_from_the_chat():
    tokenizer = TOKENIZER.with_style(ChatStyle(Engine.SGLANG, "{{ messages[0].content }}"))
    messages = [user(" riv"), {"role": "assistant", "content": "er"}]
    fields = body(messages=messages, continue_final_message=True)
    apart = TOKENIZER.encode(" riv") + TOKENIZER.encode("er")
    assert await tokenizer.encode_prompt(fields) == apart != TOKENIZER.encode(" river")


@pytest.mark.parametrize("engine", Engine)
async def test_routing_and_resuming_read_the_same_tokens_in_any_style(engine):
    tokenizer, random = TOKENIZER.with_style(ChatStyle(engine)), RandomChats(3)
    for _ in range(60):
        fields = body(**random.body())
        if tokenizer.can_encode(fields):
            ids = await tokenizer.encode_prompt(fields)
            assert tokenizer.read(fields).keys(1) == block_keys(pack_tokens(ids[:-1]), 1)


def test_a_folder_without_a_tokenizer_says_so(tmp_path):
    with pytest.raises(TokenizerUnavailable, match=r"no tokenizer\.json"):
        load_tokenizer(str(tmp_path))
