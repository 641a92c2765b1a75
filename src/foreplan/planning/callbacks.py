"""Turning what a user's function returns into the tensor that the planner needs."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from foreplan.core.errors import ModelError


def checked(name: str, value: Any, shape: tuple[int, ...], like: Tensor) -> Tensor:
    """`value` as a floating tensor of `shape`. Only axes of length 1 may differ."""
    if not isinstance(value, Tensor):
        try:
            value = torch.from_numpy(np.array(value))
        except (TypeError, ValueError):
            raise ModelError(
                f"{name} returned {type(value).__name__}; "
                f"expected a tensor or array of numbers, of shape {list(shape)}"
            ) from None
    if value.is_complex():
        raise ModelError(f"{name} returned complex numbers; expected real ones")
    if value.shape != shape:
        if [n for n in value.shape if n != 1] != [n for n in shape if n != 1]:
            raise ModelError(
                f"{name} returned shape {list(value.shape)}; expected {list(shape)}, "
                f"with one row for each of the {shape[0]} rows that it was given"
            )
        value = value.reshape(shape)
    dtype = torch.float64 if value.dtype in (torch.float64, torch.int64) else torch.float32
    tensor: Tensor = value.detach().to(like.device, dtype)
    return tensor
