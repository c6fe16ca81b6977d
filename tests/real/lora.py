"""A LoRA adapter of random weights, large enough to change the model's greedy text."""

import json
from pathlib import Path

import numpy as np

RANK = 8


def write_adapter(weights: Path, folder: Path) -> Path:
    """For the Llama model in `weights`, in PEFT's format."""
    model = json.loads((weights / "config.json").read_text())
    width = model["hidden_size"]
    value_width = width * model["num_key_value_heads"] // model["num_attention_heads"]
    outputs = {"q_proj": width, "v_proj": value_width}
    random, tensors = np.random.default_rng(0), {}
    for layer in range(model["num_hidden_layers"]):
        for module, output in outputs.items():
            name = f"base_model.model.model.layers.{layer}.self_attn.{module}"
            tensors[f"{name}.lora_A.weight"] = random.normal(0, 0.1, (RANK, width))
            tensors[f"{name}.lora_B.weight"] = random.normal(0, 0.1, (output, RANK))
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": [*outputs]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    (folder / "adapter_model.safetensors").write_bytes(_safetensors(tensors))
    return folder


def _safetensors(tensors: dict[str, np.ndarray]) -> bytes:
    index, data = {}, bytearray()
    for name, tensor in tensors.items():
        start = len(data)
        data += tensor.astype("<f4").tobytes()
        index[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": [start, len(data)]}
    header = json.dumps(index).encode()
    return len(header).to_bytes(8, "little") + header + data
