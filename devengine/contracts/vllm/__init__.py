"""vLLM with its NixlConnector: prefill first, with a ticket in `kv_transfer_params`."""

from devengine.contracts.vllm.contract import Vllm

__all__ = ["Vllm"]
