"""Request bodies: chats as agents send them, and random ones that mix all that a chat may have."""

import json
from random import Random


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def parts(*texts, **more):
    return [{"type": "text", "text": text, **more} for text in texts]


def tool(**function):
    return {"type": "function", "function": function}


def call(arguments='{"city": "Oslo"}', number=1, name="weather"):
    function = {"name": name, "arguments": arguments}
    # Mistral's templates insist on ids of nine characters.
    return {"id": f"call{number:05}", "type": "function", "function": function}


def result(content="Rain, 7 °C", number=1, **more):
    return say("tool", content, tool_call_id=f"call{number:05}", **more)


def schema(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)[:1]}


def named(name):
    return {"type": "function", "function": {"name": name}}


CITY = schema(city={"type": "string", "description": "A city"})
WEATHER = tool(name="weather", description="Tells the weather", parameters=CITY)
CLOCK = tool(name="clock", description="Tells the time <now> & here", parameters=CITY)
TOOLS = [WEATHER, CLOCK]
SYSTEM, ASK = say("system", "Be brief."), say("user", "What is the weather in Oslo?")
REPLY, THANKS = say("assistant", "It rains."), say("user", "And tomorrow?")
CALLING = say("assistant", None, tool_calls=[call()])
EDIT = json.dumps({"text": 'if a < b:\n\tprint("é")', "items": [{"at": 1.0}, None], "id": 10**20})
# What OpenAI's client adds when an agent sends a reply back as it came.
UNUSED = {"refusal": None, "annotations": [], "audio": None, "function_call": None}


def chat(*messages, **fields):
    return {"messages": list(messages), **fields}


def tool_round(calling=CALLING, answer=None):
    return chat(SYSTEM, ASK, calling, answer or result(), tools=TOOLS)


AGENT_CHATS = {
    "one question": chat(ASK),
    "several turns": chat(SYSTEM, ASK, REPLY, THANKS),
    "tools": chat(SYSTEM, ASK, tools=TOOLS),
    "a tool's keys in another order": chat(
        ASK,
        tools=[{"function": dict(reversed(WEATHER["function"].items())), "type": "function"}],
    ),
    "a tool without a description": chat(ASK, tools=[tool(name="weather", parameters=CITY)]),
    "a tool without parameters": chat(ASK, tools=[tool(name="clock", description="The time")]),
    "a strict tool": chat(ASK, tools=[tool(**WEATHER["function"], strict=True)]),
    "tool_choice none": chat(ASK, tools=TOOLS, tool_choice="none"),
    "tool_choice required": chat(ASK, tools=TOOLS, tool_choice="required"),
    "tool_choice by name": chat(ASK, tools=TOOLS, tool_choice=named("clock")),
    "a tool's result": tool_round(),
    "a tool's result as parts": tool_round(answer=result(parts("Rain", "7 °C"))),
    "a tool's result with a name": tool_round(answer=result(name="weather")),
    "a call with words": tool_round(CALLING | {"content": "Let me look."}),
    "a call with empty arguments": tool_round(CALLING | {"tool_calls": [call("")]}),
    "a call that edits code": tool_round(CALLING | {"tool_calls": [call(EDIT)]}),
    "a call that was cut short": tool_round(CALLING | {"tool_calls": [call('{"city": "Os')]}),
    "a call sent back whole": tool_round(UNUSED | CALLING),
    "a call with reasoning": tool_round(CALLING | {"reasoning_content": "I need the tool."}),
    "two calls": chat(
        ASK,
        say("assistant", "", tool_calls=[call(), call("{}", 2, "clock")]),
        *(result(), result("Noon", 2), REPLY, THANKS),
        tools=TOOLS,
    ),
    "null tool_calls": chat(ASK, REPLY | {"tool_calls": None, "refusal": None}, THANKS),
    "empty tool_calls": chat(ASK, REPLY | {"tool_calls": []}, THANKS),
    "a developer": chat(say("developer", "Be brief."), ASK),
    "a developer later on": chat(SYSTEM, ASK, REPLY, say("developer", "Be kind."), THANKS),
    "one text part": chat(say("user", parts("Hello"))),
    "two text parts": chat(
        say("system", parts("Be brief.", "Be kind.")), say("user", parts("A", "B"))
    ),
    "parts with cache_control": chat(say("user", parts("Hi", cache_control={"type": "ephemeral"}))),
    "names": chat(SYSTEM, ASK | {"name": "ann"}, REPLY | {"name": "bot"}, THANKS),
    "empty content": chat(say("system", ""), ASK, say("assistant", ""), THANKS),
    "reasoning": chat(ASK, REPLY | {"reasoning": "It is autumn."}, THANKS),
    "reasoning in a tool round": tool_round(CALLING | {"reasoning": "I need the tool."}),
    "reasoning_effort none": chat(ASK, reasoning_effort="none"),
    "reasoning_effort low": chat(ASK, reasoning_effort="low"),
    "thinking switched off": chat(ASK, chat_template_kwargs={"enable_thinking": False}),
    "an assistant's message last": chat(ASK, REPLY),
    "continue_final_message": chat(
        ASK, say("assistant", "It is "), continue_final_message=True, add_generation_prompt=False
    ),
    "a schema for the answer": chat(
        ASK, response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": CITY}}
    ),
    "documents": chat(ASK, documents=[{"title": "Oslo", "text": "It often rains."}]),
}

_TEXTS = [
    *("Hello", " padded \n", "", "Two\nlines", 'é 世界 🙂 "<b>" & \\n', "<think>Hm</think>So"),
    *("x-anthropic-billing-header: cch=1\nBe brief.", '{"a": 1}', "user"),
]
_ARGUMENTS = [
    *('{"city": "Oslo"}', "{}", '{"b":[1,2.50,null],"a":{"é":true}}', '{"n": 1e3, "city": "a\\nb"}')
    * 6,
    *("", "{broken", "[1]", "null", {"city": "Oslo"}, EDIT, '{"n": NaN}'),
]
_PLACE = {"$defs": {"Place": CITY, "Unused": {"type": "int"}}, "$ref": "#/$defs/Place"}
_PROPERTIES = [
    {"type": "string", "description": "A city"},
    {"description": "A count", "type": "integer", "default": 3},
    {"type": "array", "items": {"type": "str"}, "description": "Tags"},
    {"type": ["varchar(8)", "text", "null"], "description": "A code"},
    {"type": "string", "enum": ["c", "f"]},
    {"anyOf": [{"type": "float64"}, {"type": "null"}], "default": {"type": "int"}},
    {"type": "Dict[str, int]", "additionalProperties": {"type": "Boolean"}},
    _PLACE,
]
_EFFORTS = ["none", "minimal", "low", "medium", "high"]
_OPTIONS = {
    "reasoning_effort": [*_EFFORTS, None],
    "reasoning": [{"effort": "low"}, {"effort": "none"}, {"enabled": True}, {"enabled": False}],
    "thinking": [{"type": "enabled"}, {"type": "disabled"}, {"effort": "high"}, {}],
    "chat_template_kwargs": [
        *({"enable_thinking": value} for value in (True, False, None, "auto")),
        *({"reasoning_effort": value} for value in ("low", "high", None)),
        {"thinking": True, "date_string": "1 May 2025", "bos_token": "<s>"},
        None,
    ],
    "add_generation_prompt": [True, False],
    "add_special_tokens": [True, False],
    "documents": [[{"title": "Oslo", "text": "It often rains."}], [], None],
    "response_format": [{"type": "json_object"}],
    "parallel_tool_calls": [False],
}


class RandomChats(Random):
    """Mostly well-formed, since most templates refuse a chat whose roles do not alternate."""

    def body(self):
        messages = [self._message(self.choice(["system", "developer"]))] * self._chance(0.6)
        for _ in range(self.randrange(3)):
            messages += [self._message("user"), *self._tool_round(), self._message("assistant")]
            messages += [self._message(self.choice(["system", "developer"]))] * self._chance(0.1)
        messages += [self._message("user"), *self._tool_round()]
        body = {"messages": messages} | self._some(0.1, **_OPTIONS)
        if self._chance(0.2):
            messages.append(self._message("assistant"))
            if self._chance(0.6):
                body |= {"continue_final_message": True, "add_generation_prompt": False}
        if self._chance(0.6):
            body["tools"] = [self._tool(name) for name in ("weather", "clock")]
            body |= self._some(0.4, tool_choice=["none", "auto", "required", named("clock"), None])
        return json.loads(json.dumps(body))

    def _message(self, role):
        message = say(role, self._content(role)) | self._some(0.1, name=["ann"], unknown=[1])
        if role == "assistant":
            thoughts = ["I wonder.", "", None]
            message |= self._some(0.2, reasoning=thoughts, reasoning_content=thoughts)
            message |= self._some(0.1, tool_calls=[None, []], refusal=[None], content=[None])
            message |= self._some(0.05, thinking=["Hm."], phase=["commentary"], prefix=[True])
        elif role in ("system", "developer"):
            message |= self._some(0.05, tools=[[self._tool("search")]])
        return self._shuffled(message)

    def _content(self, role):
        if self._chance(0.7):
            return self.choice(_TEXTS)
        extra = self._some(0.2, cache_control=[{"type": "ephemeral"}], image_url=[None])
        content = parts(*self.choices(_TEXTS, k=self.choice([0, 1, 1, 2, 3])), **extra)
        others = {
            "assistant": [
                {"type": "thinking", "thinking": "Hm."},
                {"type": "refusal", "refusal": "No."},
            ],
            "tool": [{"type": "tool_reference", "name": "clock"}],
            "user": ["bare", {"type": "input_text", "text": "Typed"}, *parts(None)],
        }
        if role in others and self._chance(0.15):
            content.insert(0, self.choice(others[role]))
        return [self._shuffled(part) if isinstance(part, dict) else part for part in content]

    def _tool_round(self):
        calls = [call(self.choice(_ARGUMENTS), n) for n in range(self.choice([0, 0, 0, 1, 1, 2]))]
        for each in calls:
            each |= self._some(0.1, index=[0]) | {"function": self._shuffled(each["function"])}
        calling = self._message("assistant") | {"tool_calls": list(map(self._shuffled, calls))}
        if self._chance(0.2):
            del calling["content"]
        results = [self._message("tool") | {"tool_call_id": each["id"]} for each in calls]
        return [calling, *self.sample(results, len(results))] if calls else []

    def _tool(self, name):
        properties = dict(zip(("city", "type"), self.sample(_PROPERTIES, 2), strict=True))
        function = {"name": name}
        function |= self._some(0.85, description=["Looks it up"], parameters=[schema(**properties)])
        function |= self._some(0.1, strict=[True, False, None], unknown=[1], defer_loading=[False])
        more = self._some(0.05, defer_loading=[True], cache_control=[{"type": "ephemeral"}])
        return self._shuffled(tool(**self._shuffled(function)) | more)

    def _chance(self, probability):
        return self.random() < probability

    def _some(self, probability, **choices):
        return {key: self.choice(of) for key, of in choices.items() if self._chance(probability)}

    def _shuffled(self, fields):
        return dict(self.sample(list(fields.items()), len(fields)))
