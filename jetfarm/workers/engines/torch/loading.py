"""In which dtype a model is loaded, and what that takes.

Weights that are loaded in the dtype of their files are only mapped, and the packer reads them one layer at a time. So
a model that is to be quantised, or to keep bfloat16 weights under float32 arithmetic, never exists at full size.
"""

import torch

from jetfarm.workers.engines.torch.checkpoint import Checkpoint
from jetfarm.workers.engines.torch.fused import can_fuse
from jetfarm.workers.engines.torch.hardware import Hardware


def loading_dtype(checkpoint: Checkpoint, hardware: Hardware) -> torch.dtype:
    """The hardware's, unless the runner can convert each weight to float32 as it takes it over."""
    convertible = can_fuse(checkpoint.config) or checkpoint.stored_dtype == torch.bfloat16
    if hardware.kernels and hardware.dtype == torch.float32 and convertible:
        return checkpoint.stored_dtype or hardware.dtype
    return hardware.dtype


def needed_bytes(checkpoint: Checkpoint, hardware: Hardware, parameters: int) -> int:
    """The most memory that the weights take on the device, loading included."""
    if hardware.device.type != "cpu":
        return hardware.weight_bytes(parameters)
    if loading_dtype(checkpoint, hardware) != checkpoint.stored_dtype:
        return parameters * hardware.dtype.itemsize
    narrow = hardware.native_products and checkpoint.stored_dtype == torch.bfloat16
    return min(hardware.weight_bytes(parameters), parameters * (2 if narrow else 4))
