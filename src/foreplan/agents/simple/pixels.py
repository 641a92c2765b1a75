"""A softmax over levels for each pixel.

The logits are [level, pixel], so that all work on them runs along one long axis. With the levels
last, that work takes longer than the rest of the model.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from foreplan.agents.simple.config import SimPLeSettings
from foreplan.nn.images import from_patches
from foreplan.nn.layers import mlp

_CHANGE_GAIN = 1 / 8  # of all levels, for an output of one
# Fixed, since a learned one falls where things move, and the model then never learns to move them.
_SHARPNESS = 7.5
_FIRST_STILLNESS = 4.0  # the logit of no shift


class PixelLogits(NamedTuple):
    logits: Tensor
    shape: torch.Size  # of the frames

    def surprise(self, frames: Tensor) -> Tensor:
        """Each pixel's cross-entropy, shaped as the frames."""
        matches = frames.flatten().float() == _levels(len(self.logits), frames.device)
        right = torch.where(matches, self.logits, 0).sum(0)
        return (self.logits.logsumexp(0) - right).view(self.shape)

    def likeliest(self) -> Tensor:
        # Two maxima vectorise where an argmax does not.
        logits = self.logits.detach()
        levels = torch.where(logits == logits.amax(0), _levels(len(logits), logits.device), 0)
        return levels.amax(0).view(self.shape).byte()


class PixelHead(nn.Module):
    """Each place of the maps draws one patch. `free` logits have an output each.

    `moved` ones fall off around a peak: the present patch, moved by a predicted mix of shifts, plus
    a predicted change. A shift means the same wherever a sprite lies in its patch, so motion is
    learned from fewer updates.
    """

    def __init__(self, settings: SimPLeSettings, patch: int, channels: int) -> None:
        super().__init__()
        self._levels, self._free = settings.levels, settings.pixel_logits == "free"
        self._patch, self._reach = patch, settings.reach
        self._sizes = [patch * patch * channels, (2 * settings.reach + 1) ** 2]
        outputs = settings.levels * self._sizes[0] if self._free else sum(self._sizes)
        self.layers = mlp(settings.widths[0], settings.pixel_layers, outputs, "relu")

    def forward(self, maps: Tensor, latest: Tensor) -> PixelLogits:
        outputs = self.layers(maps).float()
        if self._free:
            logits = from_patches(outputs, self._patch).reshape(-1, self._levels)
            return PixelLogits(logits.T, latest.shape)
        change, shifts = outputs.split(self._sizes, -1)
        still = torch.arange(self._sizes[1], device=maps.device) == self._sizes[1] // 2
        mix = (shifts + _FIRST_STILLNESS * still).softmax(-1)
        moved = (mix[..., None] * self._shifted(latest)).sum(-2)
        peak = from_patches(moved + _CHANGE_GAIN * self._levels * change, self._patch)
        distances = _levels(self._levels, latest.device) - peak.flatten()
        # Linear far from the peak: in doubt the model then draws a median, where a mean would blur.
        return PixelLogits(-_SHARPNESS * (distances.square() + 0.25).sqrt(), latest.shape)

    def _shifted(self, frames: Tensor) -> Tensor:
        """[batch, rows, columns, shift, a patch's values]"""
        patch, side = self._patch, self._patch + 2 * self._reach
        padded = nn.functional.pad(frames.float().movedim(-1, 1), (self._reach,) * 4, "replicate")
        windows = padded.movedim(1, -1).unfold(1, side, patch).unfold(2, side, patch)
        shifted = windows.unfold(4, patch, 1).unfold(5, patch, 1).movedim(3, -1)
        return shifted.flatten(5).flatten(3, 4)


def _levels(count: int, device: torch.device) -> Tensor:
    return torch.arange(count, dtype=torch.float32, device=device)[:, None]
