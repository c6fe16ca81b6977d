"""Tries requests on an engine's own classes, from a checkout of its source and without a GPU.

The arguments are the checkout's folder and the engine's name. Only the modules that define requests
are loaded. Whatever else they import from the engine is a stand-in that accepts anything.
Standard input is a JSON list of `[kind, request]`, and the last line of output has for each
either `{"error": ...}` or what the engine made of it.
"""

import importlib.machinery
import importlib.util
import json
import pickle
import sys
import types
from pathlib import Path

from pydantic_core import core_schema

MODULES = {
    "trtllm": ["tensorrt_llm.serve.openai_protocol"],
    "lightllm": [
        "lightllm.server.api_models",
        "lightllm.server.core.objs.nixl_params",
        "lightllm.server.core.objs.pd_kv_trans_params",
        "lightllm.server.core.objs.sampling_params",
        "lightllm.server.multimodal_params",
        "lightllm.server.pd_io_struct",
        "lightllm.server.req_id_generator",
    ],
}
# LightLLM imports this to decode audio, and vLLM's environment does not have it.
UNUSED_LIBRARIES = {"librosa"}
CLASSES = {"/v1/completions": "CompletionRequest", "/v1/chat/completions": "ChatCompletionRequest"}


class Anything:
    def __init__(self, *_, **__):
        pass

    @classmethod
    def __get_pydantic_core_schema__(cls, *_):
        return core_schema.any_schema()


class StandIn(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Anything


class Finder:
    """Loads the `real` modules from the checkout, and stands in for the rest of their package."""

    def __init__(self, folder, real):
        self._files = {name: Path(folder, *name.split(".")).with_suffix(".py") for name in real}
        self._packages = {name.partition(".")[0] for name in real}

    def find_spec(self, name, path=None, target=None):
        if name in self._files:
            return importlib.util.spec_from_file_location(name, self._files[name])
        if name.partition(".")[0] in self._packages:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return StandIn(spec.name)

    def exec_module(self, module):
        pass


def read_body(requests, path, body):
    request = getattr(requests, CLASSES[path]).model_validate(body)
    return {"ignored": sorted(body.keys() - type(request).model_fields.keys() - {"max_tokens"})}


def read_frame(frame):
    """What a LightLLM worker does with its master's message."""
    match pickle.loads(bytes.fromhex(frame)):
        case tag, (prompt, parameters, _):
            parameters.verify()
            stops = parameters.stop_sequences
            values = {name: getattr(parameters, name) for name, *_ in parameters._fields_}
            return {
                **{name: value for name, value in values.items() if isinstance(value, int | float)},
                "tag": tag.name,
                "prompt": prompt,
                "stops": [
                    stop.to_string() or stop.to_list() for stop in stops.groups[: stops.size]
                ],
            }
        case tag, group, node:
            assert vars(node).keys() == node.__dataclass_fields__.keys(), "its fields differ"
            return {"tag": tag.name, "group": group}
        case tag, group:
            return {"tag": tag.name, "group": group}


def main(folder, engine):
    sys.meta_path.append(Finder(folder, MODULES[engine]))
    requests, verdicts = importlib.import_module(MODULES[engine][0]), []
    # Only now, or `transformers` would take them to be installed.
    sys.modules.update({name: StandIn(name) for name in UNUSED_LIBRARIES})
    for kind, request in json.load(sys.stdin):
        try:
            verdicts.append(
                read_frame(request) if kind == "frame" else read_body(requests, kind, request)
            )
        except (ValueError, AttributeError, AssertionError) as error:
            verdicts.append({"error": str(error)})
    print(json.dumps(verdicts))


if __name__ == "__main__":
    main(*sys.argv[1:])
