"""TensorRT-LLM's `trtllm-serve`: prefill first, with a ticket in `disaggregated_params`."""

from devengine.contracts.trtllm.contract import TensorRtLlm

__all__ = ["TensorRtLlm"]
