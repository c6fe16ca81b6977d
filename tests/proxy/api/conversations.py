"""One conversation with a tool's call in it, as the path and body of each of the three APIs."""

import json
from random import Random

from tests.proxy.api.chats import SCHEMA, call

TOOL = {"name": "weather", "description": "Tells it.", "parameters": SCHEMA}
ARGUMENTS = '{"city":"Köln"}'


def as_chat(system, question):
    turn = dict.fromkeys(["reasoning", "reasoning_content"], "Look it up.")
    turn |= {"content": "I will look.", "tool_calls": [call("weather", ARGUMENTS)]}
    messages = [
        {"role": "system", "content": system},
        {"role": "user", "content": question},
        {"role": "assistant"} | turn,
        {"role": "tool", "tool_call_id": "call_1", "content": "Rain."},
    ]
    tools = [{"type": "function", "function": TOOL}]
    return "/v1/chat/completions", {"messages": messages, "tools": tools, "max_tokens": 2}


def as_message(system, question):
    billing = f"x-anthropic-billing-header: cch={Random(question).getrandbits(20):x};"
    turn = [
        {"type": "thinking", "thinking": "Look it up.", "signature": "unsigned"},
        {"type": "text", "text": "I will look."},
        {"type": "tool_use", "id": "call_1", "name": "weather", "input": json.loads(ARGUMENTS)},
    ]
    result = {"type": "tool_result", "tool_use_id": "call_1", "content": "Rain."}
    return "/v1/messages", {
        "system": [{"type": "text", "text": billing}, {"type": "text", "text": system}],
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": question}]},
            {"role": "assistant", "content": turn},
            {"role": "user", "content": [result]},
        ],
        "tools": [{"name": "weather", "description": "Tells it.", "input_schema": SCHEMA}],
        "max_tokens": 2,
    }


def as_response(system, question):
    thought = [{"type": "reasoning_text", "text": "Look it up."}]
    return "/v1/responses", {
        "instructions": system,
        "input": [
            {"role": "user", "content": question},
            {"type": "reasoning", "summary": [], "content": thought},
            {"role": "assistant", "content": [{"type": "output_text", "text": "I will look."}]},
            {
                "type": "function_call",
                "call_id": "call_1",
                "name": "weather",
                "arguments": ARGUMENTS,
            },
            {"type": "function_call_output", "call_id": "call_1", "output": "Rain."},
        ],
        "tools": [{"type": "function"} | TOOL],
        "max_output_tokens": 2,
    }
