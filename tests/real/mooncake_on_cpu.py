"""Lets vLLM's MooncakeConnector start on a CPU. vLLM imports it, as a worker's extension.

The connector asks which GPU it is on, and PyTorch raises if there is none. Nothing else is changed.
"""

import torch

torch.accelerator.current_device_index = lambda: 0


class Extension:
    """It adds nothing to the worker, and is named only so that vLLM imports this module."""
