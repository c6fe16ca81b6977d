"""A task for the OpenAI Agents SDK. It prints what was said and done, as JSON."""

import asyncio
import json
import sys

from agents import (
    Agent,
    ModelSettings,
    Runner,
    function_tool,
    set_default_openai_client,
    set_tracing_disabled,
)
from openai import AsyncOpenAI

calls = []


@function_tool
async def get_weather(city: str, days: int) -> str:
    """The forecast for a city."""
    calls.append(["get_weather", {"city": city, "days": days}])
    return "21 °C"


@function_tool
async def get_time(zone: str) -> str:
    """The time in a zone."""
    calls.append(["get_time", {"zone": zone}])
    return "noon"


async def main(model: str):
    set_tracing_disabled(True)
    client = AsyncOpenAI(base_url="http://127.0.0.1:8000/v1", api_key="unused", max_retries=0)
    set_default_openai_client(client, use_for_tracing=False)
    greedy = ModelSettings(temperature=0)
    agent = Agent(name="Guide", model=model, model_settings=greedy, tools=[get_weather, get_time])
    run = Runner.run_streamed(agent, "What are the weather and the time in Paris?", max_turns=4)
    async for _ in run.stream_events():
        pass
    items = [item for response in run.raw_responses for item in response.output]
    reasoning = [part.text for item in items if item.type == "reasoning" for part in item.content]
    texts = [part.text for item in items if item.type == "message" for part in item.content]
    print(json.dumps({"reasoning": reasoning, "texts": texts, "calls": calls}))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
