"""Compiling a module whose weights will not change."""

import os
import shutil
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn


def has_compiler() -> bool:
    return shutil.which(os.environ.get("CXX", "g++")) is not None


def compiled(module: nn.Module) -> Callable[..., Any]:
    """Fuses the elementwise work, and folds and packs the weights as constants."""

    def call(*arguments: Any) -> Any:
        return module(*arguments)

    # PyTorch compiles one code object only a few times, and then silently runs it eagerly.
    own = types.FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)
    return torch.compile(own, fullgraph=True, dynamic=False, options={"freezing": True})
