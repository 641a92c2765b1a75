"""Linear layers for inference: in reduced precision, or packed for oneDNN."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WORTH_PACKING = 2_000_000  # multiply-adds; below this, oneDNN's cost per call outweighs its speed
_FUSED_ACTIVATIONS: dict[type[nn.Module], str] = {nn.ReLU: "relu", nn.SiLU: "swish"}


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
        self.activation = "none"

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs.to(self._dtype).contiguous()
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(
            inputs, self._packed, self._bias, self.activation, [], ""
        )
        return outputs


def speed_up_linears(
    module: nn.Module, dtype: torch.dtype, rows: int, pack: bool, least: int = WORTH_PACKING
) -> None:
    """Replace, in place, every Linear layer inside `module`."""
    for parent in list(module.modules()):
        for name, layer in list(parent.named_children()):
            if not isinstance(layer, nn.Linear):
                continue
            # In bf16 the plain product goes to oneDNN too, and reorders its weights every time.
            if pack and (dtype == torch.bfloat16 or rows * layer.weight.numel() >= least):
                setattr(parent, name, PackedLinear(layer, dtype, rows))
            elif dtype != layer.weight.dtype:
                setattr(parent, name, CastLinear(layer, dtype))
        if isinstance(parent, nn.Sequential):
            _fuse_activations(parent)


def _fuse_activations(layers: nn.Sequential) -> None:
    for index, (layer, following) in enumerate(pairwise(list(layers))):
        if isinstance(layer, PackedLinear) and type(following) in _FUSED_ACTIVATIONS:
            layer.activation = _FUSED_ACTIVATIONS[type(following)]
            layers[index + 1] = nn.Identity()
