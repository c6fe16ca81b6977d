"""LightLLM's own routes, on a model that any engine serves."""

from proxy.api.lightllm.generate import Generation
from proxy.api.lightllm.info import LightLlmInfo
from proxy.api.lightllm.shapes import Variant

__all__ = ["Generation", "LightLlmInfo", "Variant"]
