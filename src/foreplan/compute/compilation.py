"""Compiling a module, or the work between two products."""

import importlib.util
import os
import shutil
import types
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from foreplan.core.errors import ModelError
from foreplan.core.streams import CPU

_WORTH_FUSING = 100_000  # numbers; below this, the call and the compiling cost more than they save
_OPTIONS: dict[str, Any] = {
    "cpp.use_decompose_tanh": True,  # from one exponential
    "size_asserts": False,
    "alignment_asserts": False,
}


def has_compiler(device: torch.device = CPU) -> bool:
    if device != CPU and importlib.util.find_spec("triton") is None:
        return False
    return shutil.which(os.environ.get("CXX", "g++")) is not None


def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Fuses the elementwise work, and folds and packs the weights as constants."""

    def call(*arguments: Any) -> Any:
        return function(*arguments)

    from torch._inductor import config

    fast = torch.compile(_own_copy(call), fullgraph=True, dynamic=False, options=_OPTIONS | options)

    def with_constants(*arguments: Any) -> Any:
        if torch.compiler.is_compiling():  # as part of something larger
            return function(*arguments)
        # As an option of `compile` this comes too late: tracing has made the weights inputs.
        before, config.freezing = config.freezing, True
        try:
            return fast(*arguments)
        finally:
            config.freezing = before

    return with_constants


def compiled_for_user(function: Callable[..., Any]) -> Callable[..., Any]:
    from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException

    from foreplan.compute.columns import ByColumns

    fast = compiled(function, post_grad_custom_post_pass=ByColumns())

    def explained(*arguments: Any) -> Any:
        try:
            return fast(*arguments)
        except (TorchDynamoException, FailOnRecompileLimitHit) as error:
            raise ModelError(
                f"PyTorch cannot compile your model ({str(error).splitlines()[0]}). Write it in "
                "PyTorch alone, with whatever changes kept in tensors, or do not compile"
            ) from error

    return explained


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
        if not self.may_fuse or inputs.numel() < _WORTH_FUSING or torch.compiler.is_compiling():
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
