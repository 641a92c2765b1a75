"""Images as both networks see them: levels of intensity, grouped by patch and stacked in time.

A frame is uint8 [..., rows, columns, a patch's pixels]. A stack joins frames on the last axis,
oldest first.
"""

import torch
from torch import Tensor, nn

from foreplan.agents.simple.config import SimPLeSettings
from foreplan.core.errors import SettingsError
from foreplan.core.observations import ObservationSpace
from foreplan.nn.scaling import Standardiser


class Frames(nn.Module):
    def __init__(self, settings: SimPLeSettings, observations: ObservationSpace) -> None:
        super().__init__()
        height, width, channels = self._image_shape = observations.image_shape
        patch = self._patch = settings.patch_size
        if height % patch or width % patch:
            raise SettingsError(
                f"env.image_size ({height} × {width}) must be a multiple of agent.patch_size "
                f"({patch})"
            )
        self.grid, self.pixels = (height // patch, width // patch), patch * patch * channels
        self._levels, self._count = settings.levels, settings.frames
        levels = settings.levels
        self.scale = Standardiser((*self.grid, self.pixels), levels / 2, levels / 2, one_std=True)

    def from_images(self, images: Tensor) -> Tensor:
        levels = (images.int() * self._levels >> 8).byte()
        bands = levels.reshape(*images.shape[:-3], self.grid[0], self._patch, self.grid[1], -1)
        return bands.transpose(-3, -2).flatten(-2)

    def to_images(self, frames: Tensor) -> Tensor:
        bands = frames.unflatten(-1, (self._patch, -1)).transpose(-3, -2)
        return (bands.reshape(-1, *self._image_shape).int() * 255 // (self._levels - 1)).byte()

    def stacks(self, frames: Tensor) -> Tensor:
        """Every run of consecutive frames in [time, ...]."""
        count = len(frames) - self._count + 1
        return torch.cat([frames[age : age + count] for age in range(self._count)], -1)

    def push(self, stack: Tensor, frame: Tensor) -> Tensor:
        return torch.cat([stack[..., self.pixels :], frame], -1)

    def latest(self, stack: Tensor) -> Tensor:
        return stack[..., -self.pixels :]

    def forward(self, stack: Tensor) -> Tensor:
        """Less the mean frame, so that a still background reads as nothing."""
        gain = 1 / self.scale.std
        shift = (-gain * self.scale.mean).repeat(1, 1, stack.shape[-1] // self.pixels)
        return torch.addcmul(shift, stack.to(shift.dtype), gain)
