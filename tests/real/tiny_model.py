"""A Llama of two random layers around the simulated model's tokenizer, and LoRA adapters for it.

A real engine serves it in milliseconds, and makes the same tokens of a prompt as the devengine.
Like the simulated model it writes whole words. It ends only after the token `<|endoftext|>`.
"""

import json
import shutil
from pathlib import Path

import numpy as np

from devengine import SIMULATED_TOKENIZER
from devengine.simulated import TOKENIZER, WORDS
from tests.contract.engines import GENERATION_CONFIG, LAST_WORD

LAYERS = 2
WIDTH = 128
HEADS = 2
VOCABULARY = 1024  # The tokenizer's, rounded up as engines pad it.
RANK = 8
KV_BYTES_PER_TOKEN = LAYERS * 2 * WIDTH * 4  # A key and a value, of 32-bit numbers.
_PROJECTIONS = [f"self_attn.{x}_proj" for x in "qkvo"] + [
    f"mlp.{x}_proj" for x in ("gate", "up", "down")
]


def write_model(folder: Path) -> Path:
    shutil.copytree(SIMULATED_TOKENIZER, folder)
    shutil.copy(GENERATION_CONFIG, folder)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "max_position_embeddings": 4096,
        "eos_token_id": TOKENIZER.end_id,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config))
    _save(folder / "model.safetensors", _weights(np.random.default_rng(0)))
    return folder


def write_adapter(folder: Path, seed: int) -> Path:
    folder.mkdir()
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}
    config["target_modules"] = ["q_proj", "v_proj"]
    (folder / "adapter_config.json").write_text(json.dumps(config))
    dice = np.random.default_rng(seed)
    tensors = {
        f"base_model.model.model.layers.{layer}.self_attn.{module}.lora_{half}.weight": dice.normal(
            0, 0.3, shape
        )
        for layer in range(LAYERS)
        for module in config["target_modules"]
        for half, shape in (("A", (RANK, WIDTH)), ("B", (WIDTH, RANK)))
    }
    _save(folder / "adapter_model.safetensors", tensors)
    return folder


def _weights(dice: np.random.Generator) -> dict[str, np.ndarray]:
    """The first feature is kept for one purpose: the last word sets it, and the end reads it."""
    embedding, output = dice.normal(size=(VOCABULARY, WIDTH)), np.zeros((VOCABULARY, WIDTH))
    words = TOKENIZER.encode("".join(f" {word}" for word in WORDS))
    output[words] = dice.normal(0, 0.3, (len(words), WIDTH))
    embedding[:, 0] = output[:, 0] = 0
    embedding[TOKENIZER.encode(LAST_WORD), 0] = output[TOKENIZER.end_id, 0] = 100
    tensors = {"model.embed_tokens": embedding, "lm_head": output, "model.norm": np.ones(WIDTH)}
    for layer in (f"model.layers.{index}" for index in range(LAYERS)):
        for name in _PROJECTIONS:
            tensors[f"{layer}.{name}"] = dice.normal(0, 0.15, (WIDTH, WIDTH))
            tensors[f"{layer}.{name}"][0] = 0
        for name in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"{layer}.{name}"] = np.ones(WIDTH)
    return {f"{name}.weight": tensor for name, tensor in tensors.items()}


def _save(path: Path, tensors: dict[str, np.ndarray]):
    """In the safetensors format, whose package the project does not otherwise need."""
    header, data = {}, b""
    for name, tensor in tensors.items():
        start, data = len(data), data + tensor.astype("<f4").tobytes()
        header[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
