"""Acting with a running average of the weights that are being trained."""

import copy
from typing import Generic, TypeVar

import torch
from torch import nn

Module = TypeVar("Module", bound=nn.Module)


class Averaging(Generic[Module]):
    """Train `learning`, a copy of `acting`. Each `follow` keeps `retention` of `acting`."""

    def __init__(self, acting: Module, retention: float) -> None:
        self.learning, self._pull = copy.deepcopy(acting), 1 - retention
        self._averages = [weights.detach() for weights in acting.parameters()]
        self._weights = [weights.detach() for weights in self.learning.parameters()]

    def follow(self) -> None:
        torch._foreach_lerp_(self._averages, self._weights, self._pull)
