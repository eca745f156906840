"""Converts between PyTorch's tensors and NumPy's arrays, without copying."""

from __future__ import annotations

import numpy as np
import torch

from crosstune.arrays import Array, array_type


def as_array(x: torch.Tensor) -> Array:
    """Returns a view of a CPU tensor. Unlike `Tensor.numpy`, it leaves the tensor resizable."""
    if x.dtype == torch.bfloat16:
        return np.from_dlpack(x.detach().view(torch.int16)).view(array_type("bfloat16"))
    return np.from_dlpack(x.detach())


def as_tensor(array: Array) -> torch.Tensor:
    """Returns a view of an array, which may be of bfloat16."""
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
