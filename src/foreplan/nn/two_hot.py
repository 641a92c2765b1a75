"""Regression as classification over evenly spaced bins of symlog(value)."""

import torch
from torch import Tensor, nn

_REACH = 10


def symlog(values: Tensor) -> Tensor:
    return values.sign() * values.abs().log1p()


def symexp(values: Tensor) -> Tensor:
    return values.sign() * values.abs().expm1()


class TwoHot(nn.Module):
    places: Tensor

    def __init__(self, bins: int) -> None:
        super().__init__()
        self.register_buffer("places", torch.linspace(-_REACH, _REACH, bins), persistent=False)

    def forward(self, logits: Tensor) -> Tensor:
        """The value that logits [..., bins] stand for."""
        return symexp(logits.softmax(-1, dtype=torch.float32).mul(self.places).sum(-1))

    def cross_entropy(self, logits: Tensor, values: Tensor) -> Tensor:
        """Against each value's mass, split between its two neighbouring bins."""
        gaps = len(self.places) - 1
        place = (symlog(values).clamp(-_REACH, _REACH) + _REACH) * (gaps / (2 * _REACH))
        below = place.floor().clamp(max=gaps - 1)
        neighbours = torch.stack([below, below + 1], -1).long().expand(*logits.shape[:-1], 2)
        lower, upper = logits.log_softmax(-1, dtype=torch.float32).gather(-1, neighbours).unbind(-1)
        return -torch.lerp(lower, upper, place - below)
