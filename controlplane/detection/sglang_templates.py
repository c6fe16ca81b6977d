"""What SGLang's `--chat-template` stands for: a Jinja file, a JSON file, or a built-in template.

The last two are not Jinja, so proxies cannot render them. They also end a turn at strings of their
own, which a resumed chat has to be told.
"""

from contextlib import suppress

import msgspec

from controlplane.detection import launch

_IM_END, _END_OF_TEXT, _DEEPSEEK_END = (
    "<|im_end|>",
    "<|endoftext|>",
    "<\uff5cend▁of▁sentence\uff5c>",
)

# As of SGLang 1.0.1.
_BUILT_IN_STOPS = {
    "llama-2": ("[INST]", "[/INST]", "<<SYS>>", "<</SYS>>"),
    "mistral devstral": ("[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "llama-4": ("<|end_of_text|>", "<|eot|>", "<|eom|>"),
    "llama_3_vision llava_llama_3": ("<|end_of_text|>", "<|eot_id|>"),
    "chatml chatml-llava minicpmv minicpmv-4.5 minicpmo": (_END_OF_TEXT, _IM_END),
    "qwen2-vl qwen2-audio kimi-vl moss-vl points-v15-chat": (_IM_END,),
    "gme-qwen2-vl whisper": (_END_OF_TEXT,),
    "internlm2-chat internvl-2-5": (_IM_END, "<|action_end|>"),
    "deepseek-ocr": (_DEEPSEEK_END,),
    "deepseek-vl2": ("User:", _DEEPSEEK_END),
    "janus-pro": ("<|User|>", _DEEPSEEK_END),
    "gemma-it": ("<end_of_turn>",),
    "paddle-ocr": ("<|end_of_sentence|>",),
    "phi-4-mm": ("<|end|>",),
}


class _JsonTemplate(msgspec.Struct):
    stop_str: str | tuple[str, ...] | None = None


def text_of(name: str) -> str | None:
    return launch.read_file(name) if name.endswith(".jinja") else None


def stops_of(name: str) -> tuple[str, ...]:
    if name.endswith(".json"):
        with suppress(msgspec.DecodeError):
            stops = msgspec.json.decode(launch.read_file(name) or "", type=_JsonTemplate).stop_str
            return (stops,) if isinstance(stops, str) else stops or ()
    return next((stops for names, stops in _BUILT_IN_STOPS.items() if name in names.split()), ())
