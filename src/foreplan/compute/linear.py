"""Linear layers for inference: in reduced precision, or packed for oneDNN."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_WORTH_PACKING = 900_000  # multiply-adds; below this, oneDNN's cost per call outweighs its speed
_FUSED_ACTIVATIONS: dict[type[nn.Module], str] = {nn.ReLU: "relu", nn.SiLU: "swish"}


class _FastLinear(nn.Linear):
    """With `plain`, it can stand in for any Linear layer: it has its weights, and gives float32."""

    def __init__(self, layer: nn.Linear, dtype: torch.dtype, plain: bool) -> None:
        nn.Module.__init__(self)  # Linear's own would draw new weights
        self._dtype, self._plain = dtype, plain
        self.in_features, self.out_features = layer.in_features, layer.out_features
        if plain:
            self.weight, self.bias = layer.weight, layer.bias
        self._weight = layer.weight.detach().to(dtype)
        self._bias = None if layer.bias is None else layer.bias.detach().to(dtype)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {self._dtype}"


class CastLinear(_FastLinear):
    def forward(self, inputs: Tensor) -> Tensor:
        outputs = F.linear(inputs.to(self._dtype), self._weight, self._bias)
        return outputs.float() if self._plain else outputs


class PackedLinear(_FastLinear):
    """The weights are reordered once, for oneDNN's kernels. These operators are private."""

    def __init__(self, layer: nn.Linear, dtype: torch.dtype, plain: bool, rows: int) -> None:
        super().__init__(layer, dtype, plain)
        self._packed = torch.ops.mkldnn._reorder_linear_weight(self._weight, rows)
        # In bf16 the plain product goes to oneDNN too, and reorders its weights every time.
        self._fewest_inputs = _WORTH_PACKING // layer.out_features * (dtype == torch.float32)

    def forward(self, inputs: Tensor, activation: nn.Module | None = None) -> Tensor:
        inputs = inputs.to(self._dtype)
        if inputs.numel() < self._fewest_inputs:  # at each call, since episodes come in batches
            outputs: Tensor = F.linear(inputs, self._weight, self._bias)
            if activation is not None:
                outputs = activation.forward(outputs)
            return outputs
        weight = self._weight if torch.compiler.is_compiling() else self._packed
        fused = "none" if activation is None else _FUSED_ACTIVATIONS[type(activation)]
        product: Tensor = torch.ops.mkldnn._linear_pointwise(
            inputs.contiguous(), weight, self._bias, fused, [], ""
        )
        return product.float() if self._plain else product


def input_dtype(layer: nn.Module) -> torch.dtype:
    return layer._dtype if isinstance(layer, _FastLinear) else torch.float32


def speed_up_linears(
    module: nn.Module, dtype: torch.dtype, rows: int, pack: bool, plain: bool = False
) -> None:
    """Replace, in place, every Linear layer inside `module`."""
    for parent in list(module.modules()):
        for name, layer in list(parent._modules.items()):
            # A subclass or a hook may compute something else.
            if type(layer) is not nn.Linear or _is_hooked(layer):
                continue
            if pack:
                setattr(parent, name, PackedLinear(layer, dtype, plain, rows))
            elif dtype != layer.weight.dtype:
                setattr(parent, name, CastLinear(layer, dtype, plain))
        if pack and type(parent) is nn.Sequential:
            _fuse_activations(parent)


def _is_hooked(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks)


def _fuse_activations(layers: nn.Sequential) -> None:
    """Only in a call of the whole, so that code which picks out a layer gets what it did."""
    steps: list[Callable[[Tensor], Tensor]] = []
    for layer in layers:
        fusible = type(layer) in _FUSED_ACTIVATIONS and not _is_hooked(layer)
        if fusible and steps and isinstance(steps[-1], PackedLinear):
            steps[-1] = partial(steps[-1].forward, activation=layer)
        else:
            steps.append(layer)
    layers.forward = partial(_in_turn, steps)  # type: ignore[method-assign]


def _in_turn(steps: Sequence[Callable[[Tensor], Tensor]], input: Tensor) -> Tensor:
    for step in steps:
        input = step(input)
    return input
