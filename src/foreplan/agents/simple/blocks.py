"""Layers on feature maps [batch, rows, columns, channels], the layout that CPUs run fastest."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def convolve(layer: nn.Module, maps: Tensor) -> Tensor:
    convolved: Tensor = layer(maps.movedim(-1, 1))
    return convolved.movedim(1, -1)


class Shrink(nn.Module):
    """A strided convolution and a ReLU, padded to divide each side by the stride, rounding up."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - stride + 1) // 2)
        self._stride = stride

    def forward(self, maps: Tensor) -> Tensor:
        rows, columns = (-side % self._stride for side in maps.shape[1:3])
        padded = F.pad(maps, (0, 0, 0, columns, 0, rows)) if rows or columns else maps
        return convolve(self.conv, padded).relu()


class Injection(nn.Module):
    """x ← x · σ(A v) + B v, for a vector v such as the action."""

    def __init__(self, size: int, channels: int) -> None:
        super().__init__()
        self.linear = nn.Linear(size, 2 * channels)

    def forward(self, maps: Tensor, vector: Tensor) -> Tensor:
        gate, shift = self.linear(vector.to(maps.dtype))[:, None, None].chunk(2, -1)
        return torch.addcmul(shift, maps, gate.sigmoid())


class Positions(nn.Module):
    """Adds sinusoids of the row and the column."""

    table: Tensor

    def __init__(self, grid: tuple[int, int], channels: int) -> None:
        super().__init__()
        count = channels // 4
        rates = 1e-4 ** (torch.arange(count) / max(count - 1, 1))
        places = torch.meshgrid(*map(torch.arange, grid), indexing="ij")
        waves = [
            wave(place[..., None] * rates) for place in places for wave in (torch.sin, torch.cos)
        ]
        table = F.pad(torch.cat(waves, -1), (0, channels % 4))
        self.register_buffer("table", table, persistent=False)

    def forward(self, maps: Tensor) -> Tensor:
        return maps + self.table.to(maps.dtype)


def drop(maps: Tensor, rate: float, source: torch.Generator | None) -> Tensor:
    """Dropout from our own stream; with no `source`, none."""
    if source is None or not rate:
        return maps
    return maps * torch.empty_like(maps).bernoulli_(1 - rate, generator=source) / (1 - rate)


def choose(logits: Tensor, noise: Tensor) -> Tensor:
    """A draw from softmax(logits), given standard normal noise. Zero noise gives the likeliest."""
    gumbel = -(-torch.special.ndtr(noise).clamp(1e-7, 1 - 1e-7).log()).log()
    return torch.argmax(logits.float() + gumbel, -1)
