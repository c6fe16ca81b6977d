"""Turns chats into token ids with an engine's own request classes and serving code.

It runs in the engine's environment, with no server: `oracle.py ENGINE MODEL CASES ANSWERS NOW`.
CASES is a JSON list of setups, each a template, how the engine was given it, and request bodies.
ANSWERS gets a list for each setup, with the ids of each body, or null where the engine refuses it.
NOW is the time that templates are told.
"""

import asyncio
import json
import logging
import os
import runpy
import sys
import tempfile
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace
from unittest import mock


def vllm(model):
    from vllm.config import DeviceConfig, ModelConfig, VllmConfig
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.renderers import renderer_from_config
    from vllm.renderers.online_renderer import OnlineRenderer

    config = ModelConfig(model=model, dtype="float32")
    renderer = renderer_from_config(VllmConfig(config, device_config=DeviceConfig("cpu")))
    loop = asyncio.new_event_loop()

    def start(template, overrides, defaults):
        # vLLM treats the model's own template and one from `--chat-template` alike.
        server = OnlineRenderer(
            config,
            renderer,
            request_logger=None,
            chat_template=template,
            chat_template_content_format="auto",
            enable_auto_tools=True,
            tool_parser="pythonic",
            default_chat_template_kwargs=defaults,
        )

        def tokenize(body):
            request = ChatCompletionRequest.model_validate(body)
            _, (prompt,) = loop.run_until_complete(server.render_chat(request))
            return prompt["prompt_token_ids"]

        return tokenize

    return start


def sglang(model):
    on_cpu = runpy.run_path(str(Path(__file__).parents[1] / "sglang_on_cpu.py"))
    os.environ.update(on_cpu["ENVIRONMENT"])
    on_cpu["replace_absent_packages"]()
    on_cpu["replace_triton"]()
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest
    from sglang.srt.entrypoints.openai.serving_chat import OpenAIServingChat
    from sglang.srt.parser.template_manager import TemplateManager
    from sglang.srt.runtime_context import get_context
    from transformers import AutoTokenizer

    get_context().override_server_args().install()
    manager = SimpleNamespace(
        tokenizer=AutoTokenizer.from_pretrained(model),
        model_config=ModelConfig(model),
        model_path=model,
        served_model_name="model",
        processor=None,
        server_args=None,
        config_value=lambda name: None,
    )

    def start(template, overrides, defaults):
        get_context().override("oracle", default_chat_template_kwargs=defaults)
        templates = TemplateManager()
        manager.tokenizer.chat_template = None if overrides else template
        with tempfile.NamedTemporaryFile("w", suffix=".jinja") as file:
            Path(file.name).write_text(template)
            templates.load_chat_template(manager, file.name if overrides else None, model)
        server = OpenAIServingChat(manager, templates)

        def tokenize(body):
            request = ChatCompletionRequest.model_validate(body)
            if error := server._validate_request(request):
                raise ValueError(error)
            return server._convert_to_internal_request(request)[0].input_ids

        return tokenize

    return start


def answer(tokenize, body):
    try:
        return list(tokenize(body))
    except Exception:  # A server answers any of them with an error.
        return None


if __name__ == "__main__":
    engine, model, cases, answers, now = sys.argv[1:]
    start = {"vllm": vllm, "sglang": sglang}[engine](model)
    logging.disable()
    clock = SimpleNamespace(now=lambda: datetime.fromisoformat(now))
    mock.patch("transformers.utils.chat_template_utils.datetime", clock).start()
    results = []
    for setup in json.loads(Path(cases).read_text()):
        tokenize = start(setup["template"], setup["overrides"], setup["defaults"])
        results.append([answer(tokenize, body) for body in setup["bodies"]])
    Path(answers).write_text(json.dumps(results))
