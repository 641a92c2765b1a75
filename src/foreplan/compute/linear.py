"""Linear layers for inference: in reduced precision, or packed for oneDNN."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WORTH_PACKING = 2_000_000  # multiply-adds; below this, oneDNN's cost per call outweighs its speed
_FUSED_ACTIVATIONS: dict[type[nn.Module], str] = {nn.ReLU: "relu", nn.SiLU: "swish"}


class _FastLinear(nn.Module):
    """With `plain`, it can stand in for any Linear layer: it has its fields, and gives float32."""

    def __init__(self, layer: nn.Linear, dtype: torch.dtype, plain: bool) -> None:
        super().__init__()
        self._dtype, self._plain = dtype, plain
        if plain:
            self.in_features, self.out_features = layer.in_features, layer.out_features
            self.weight, self.bias = layer.weight, layer.bias
        self._weight = layer.weight.detach().to(dtype)
        self._bias = None if layer.bias is None else layer.bias.detach().to(dtype)


class CastLinear(_FastLinear):
    def forward(self, inputs: Tensor) -> Tensor:
        outputs = F.linear(inputs.to(self._dtype), self._weight, self._bias)
        return outputs.float() if self._plain else outputs


class PackedLinear(_FastLinear):
    """The weights are reordered once, for oneDNN's kernels. These operators are private."""

    def __init__(self, layer: nn.Linear, dtype: torch.dtype, plain: bool, rows: int) -> None:
        super().__init__(layer, dtype, plain)
        self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight, rows)
        self.activation = "none"

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs.to(self._dtype).contiguous()
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(
            inputs, self._weight, self._bias, self.activation, [], ""
        )
        return outputs.float() if self._plain else outputs


def input_dtype(layer: nn.Module) -> torch.dtype:
    return layer._dtype if isinstance(layer, _FastLinear) else torch.float32


def speed_up_linears(
    module: nn.Module,
    dtype: torch.dtype,
    rows: int,
    pack: bool,
    least: int = WORTH_PACKING,
    plain: bool = False,
) -> None:
    """Replace, in place, every Linear layer inside `module`."""
    for parent in list(module.modules()):
        for name, layer in list(parent.named_children()):
            # A subclass or a hook may compute something else.
            if type(layer) is not nn.Linear or layer._forward_hooks or layer._forward_pre_hooks:
                continue
            # In bf16 the plain product goes to oneDNN too, and reorders its weights every time.
            if pack and (dtype == torch.bfloat16 or rows * layer.weight.numel() >= least):
                setattr(parent, name, PackedLinear(layer, dtype, plain, rows))
            elif dtype != layer.weight.dtype:
                setattr(parent, name, CastLinear(layer, dtype, plain))
        if type(parent) is nn.Sequential:
            _fuse_activations(parent)


def _fuse_activations(layers: nn.Sequential) -> None:
    for index, (layer, following) in enumerate(pairwise(list(layers))):
        if isinstance(layer, PackedLinear) and type(following) in _FUSED_ACTIVATIONS:
            layer.activation = _FUSED_ACTIVATIONS[type(following)]
            layers[index + 1] = nn.Identity()
