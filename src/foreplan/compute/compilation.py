"""Compiling a module, or the work between two products."""

import os
import shutil
import types
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

_WORTH_FUSING = 100_000  # numbers; below this, the call and the compiling cost more than they save
_OPTIONS: dict[str, Any] = {
    "cpp.use_decompose_tanh": True,  # from one exponential
    "size_asserts": False,
    "alignment_asserts": False,
}


def has_compiler() -> bool:
    return shutil.which(os.environ.get("CXX", "g++")) is not None


def compiled(module: nn.Module, frozen: bool = True) -> Callable[..., Any]:
    """Fuses the elementwise work. If `frozen`, it folds and packs the weights as constants."""

    def call(*arguments: Any) -> Any:
        return module(*arguments)

    from torch._inductor import config

    fast = torch.compile(_own_copy(call), fullgraph=frozen, dynamic=False, options=_OPTIONS)

    def with_constants(*arguments: Any) -> Any:
        # As an option of `compile` this comes too late: tracing has made the weights inputs.
        with config.patch(freezing=True):
            return fast(*arguments)

    return with_constants if frozen else fast


def _own_copy(function: Any) -> Callable[..., Any]:
    """PyTorch compiles one code object only a few times, and then silently runs it eagerly."""
    code = function.__code__.replace()
    return types.FunctionType(code, function.__globals__, closure=function.__closure__)


class Fusible(nn.Module):
    """Work on each row alone, as the function `work` of the inputs and this layer's weights.

    The weights are arguments, so one compiled kernel serves every layer of the same width.
    """

    work: Callable[..., Tensor]
    may_fuse = False

    def forward(self, inputs: Tensor) -> Tensor:
        weights = self._parameters.values()
        if not self.may_fuse or inputs.numel() < _WORTH_FUSING:
            return self.work(inputs, *weights)
        rows = inputs.flatten(0, -2)
        torch._dynamo.mark_dynamic(rows, 0)
        return _fused(self.work, rows.shape[1], rows.dtype)(rows, *weights).view_as(inputs)


@cache
def _fused(work: Callable[..., Tensor], width: int, dtype: torch.dtype) -> Callable[..., Tensor]:
    return torch.compile(_own_copy(work), fullgraph=True, options=_OPTIONS)


def allow_fusing(module: nn.Module, allowed: bool) -> None:
    for layer in module.modules():
        if isinstance(layer, Fusible):
            layer.may_fuse = allowed
