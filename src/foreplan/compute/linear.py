"""Linear layers for inference: in reduced precision, or packed for oneDNN."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_WORTH_PACKING = 2_000_000  # multiply-adds; below this, oneDNN's cost per call outweighs its speed


class CastLinear(nn.Module):
    def __init__(self, layer: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__()
        self._layer = layer.to(dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        return F.linear(inputs.to(self._layer.weight.dtype), self._layer.weight, self._layer.bias)


class PackedLinear(nn.Module):
    """The weights are reordered once, for oneDNN's kernels. These operators are private."""

    def __init__(self, layer: nn.Linear, dtype: torch.dtype, rows: int) -> None:
        super().__init__()
        self._dtype, self._bias = dtype, layer.to(dtype).bias
        self._packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight, rows)

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs.to(self._dtype).contiguous()
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(
            inputs, self._packed, self._bias, "none", [], ""
        )
        return outputs


def speed_up_linears(module: nn.Module, dtype: torch.dtype, rows: int, pack: bool) -> None:
    """Replace, in place, every Linear layer inside `module`."""
    for parent in list(module.modules()):
        for name, layer in list(parent.named_children()):
            if not isinstance(layer, nn.Linear):
                continue
            if pack and rows * layer.weight.numel() >= _WORTH_PACKING:
                setattr(parent, name, PackedLinear(layer, dtype, rows))
            elif dtype != layer.weight.dtype:
                setattr(parent, name, CastLinear(layer, dtype))
