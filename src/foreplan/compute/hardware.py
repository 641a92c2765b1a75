"""Where, and in what precision, a run computes."""

import copy
from contextlib import AbstractContextManager
from typing import Any, Literal, TypeVar

import torch
from torch import nn

from foreplan.compute.allocator import keep_freed_memory
from foreplan.core.errors import SettingsError
from foreplan.core.settings import Settings

Module = TypeVar("Module", bound=nn.Module)


class ComputeSettings(Settings):
    device: Literal["cpu", "cuda"] = "cpu"
    precision: Literal["auto", "fp32", "bf16", "int8"] = "auto"
    compile: Literal["auto", "on", "off"] = "auto"


class Compute:
    def __init__(self, settings: ComputeSettings) -> None:
        self.device = torch.device(settings.device)
        self.precision = "fp32"
        keep_freed_memory()

    def inference(self, module: Module, rows: int, calls: int) -> Module:
        return copy.deepcopy(module).requires_grad_(False)

    def training(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bf16")
