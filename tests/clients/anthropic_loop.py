"""A task for the tool runner of Anthropic's SDK. It prints what was said and done, as JSON."""

import json
import sys

from anthropic import Anthropic, beta_tool

calls = []


@beta_tool
def get_weather(city: str, days: int) -> str:
    """The forecast for a city."""
    calls.append(["get_weather", {"city": city, "days": days}])
    return "21 °C"


@beta_tool
def get_time(zone: str) -> str:
    """The time in a zone."""
    calls.append(["get_time", {"zone": zone}])
    return "noon"


def main(model: str):
    client = Anthropic(base_url="http://127.0.0.1:8000", api_key="unused", max_retries=0)
    runner = client.beta.messages.tool_runner(
        model=model,
        max_tokens=1000,
        thinking={"type": "adaptive"},
        messages=[{"role": "user", "content": "What are the weather and the time in Paris?"}],
        tools=[get_weather, get_time],
        max_iterations=4,
        stream=True,
    )
    blocks = [block for turn in runner for block in turn.get_final_message().content]
    reasoning = [block.thinking for block in blocks if block.type == "thinking"]
    texts = [block.text for block in blocks if block.type == "text"]
    print(json.dumps({"reasoning": reasoning, "texts": texts, "calls": calls}))


if __name__ == "__main__":
    main(sys.argv[1])
