"""The video model: from a stack of frames and an action to the next frame and the reward."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from foreplan.agents.simple.blocks import Injection, Positions, Shrink, convolve, drop
from foreplan.agents.simple.config import SimPLeSettings
from foreplan.agents.simple.frames import Frames
from foreplan.agents.simple.latent import Posterior, Prior
from foreplan.agents.simple.pixels import PixelHead, PixelLogits
from foreplan.core.actions import ActionSpace
from foreplan.nn.layers import mlp
from foreplan.nn.scaling import ActionFeatures


class Prediction(NamedTuple):
    pixels: PixelLogits
    reward: Tensor  # logits [batch, 3] of −1, 0 and 1
    end: Tensor | None  # a logit [batch]


class _Level(nn.Module):
    """One step down the U, and the matching step up."""

    def __init__(
        self, settings: SimPLeSettings, grid: tuple[int, int], outer: int, inner: int, actions: int
    ) -> None:
        super().__init__()
        self.positions = Positions(grid, outer) if settings.positions else nn.Identity()
        self.shrink, self.inner_norm = Shrink(outer, inner, 4, 2), _norm(settings, inner)
        self.action = Injection(actions, inner)
        self.grow = nn.ConvTranspose2d(inner, outer, 4, 2, 1)
        self.outer_norm = _norm(settings, outer)

    def down(self, maps: Tensor) -> Tensor:
        shrunk: Tensor = self.inner_norm(self.shrink(self.positions(maps)))
        return shrunk

    def up(self, maps: Tensor, skip: Tensor, action: Tensor) -> Tensor:
        grown = convolve(self.grow, self.action(maps, action)).relu()
        rows, columns = skip.shape[1:3]
        joined: Tensor = self.positions(self.outer_norm(grown[:, :rows, :columns] + skip))
        return joined


def _norm(settings: SimPLeSettings, width: int) -> nn.Module:
    return nn.LayerNorm(width) if settings.layer_norm else nn.Identity()


class VideoModel(nn.Module):
    def __init__(self, settings: SimPLeSettings, frames: Frames, actions: ActionSpace) -> None:
        super().__init__()
        self._settings, widths = settings, settings.widths
        self.frames, self.action_features = frames, ActionFeatures(actions)
        self.embed, patch = nn.Sequential(), settings.patch_size
        width = settings.frames * patch**2 * frames.channels
        for channels, kernel, stride in settings.stem_convs:
            self.embed.append(Shrink(width, channels, kernel, stride))
            width, patch = channels, patch * stride
        if width != widths[0] or not settings.stem_convs:
            self.embed.append(nn.Linear(width, widths[0]))
        grid = frames.grid(patch)
        if settings.early_action:
            self.early_action = Injection(actions.size, widths[0])
        self._levels = []
        for outer, inner in pairwise(widths):
            self._levels.append(_Level(settings, grid, outer, inner, actions.size))
            grid = -(-grid[0] // 2), -(-grid[1] // 2)
        self.levels, middle = nn.ModuleList(self._levels), widths[-1]
        self.action = Injection(actions.size, middle)
        if settings.stochastic:
            self.posterior = Posterior(settings, frames, patch, actions.size)
            self.prior = Prior(settings, grid[0] * grid[1] * middle)
            self.latent = Injection(settings.tokens * settings.token_bits, middle)
        self.first, self.second = Shrink(middle, middle, 3, 1), Shrink(middle, middle, 3, 1)
        self.middle_norm = _norm(settings, middle)
        self.pixel_head = PixelHead(settings, patch, frames.channels)
        outcomes = 3 + settings.end_head
        self.reward_head = mlp(middle + widths[0], [settings.reward_width], outcomes, "relu")

    def encode(
        self, stack: Tensor, action: Tensor, source: torch.Generator | None = None
    ) -> list[Tensor]:
        """The maps on the way down; the last has read the action. `source` turns dropout on."""
        maps = [self.embed(self.frames(stack, self._settings.patch_size))]
        features = self.action_features(action)
        if self._settings.early_action:
            maps = [self.early_action(maps[0], features)]
        for level in self._levels:
            maps.append(level.down(drop(maps[-1], self._settings.dropout, source)))
        return [*maps[:-1], self.action(maps[-1], features)]

    def decode(
        self,
        stack: Tensor,
        action: Tensor,
        skips: list[Tensor],
        middle: Tensor,
        source: torch.Generator | None = None,
    ) -> Prediction:
        settings, features = self._settings, self.action_features(action)
        middle = self.first(drop(middle, settings.middle_dropout, source))
        again = self.second(drop(middle, settings.middle_dropout, source))
        maps = middle = self.middle_norm(middle + again)
        for level, skip in zip(self._levels[::-1], skips[::-1], strict=True):
            maps = level.up(drop(maps, settings.dropout, source), skip, features)
        outcomes = self.reward_head(torch.cat([self._pool(middle), self._pool(maps)], -1)).float()
        end = outcomes[:, 3] if settings.end_head else None
        return Prediction(self.pixel_head(maps, stack[:, -1]), outcomes[:, :3], end)

    def _pool(self, maps: Tensor) -> Tensor:
        places = maps.flatten(1, 2)
        # Not `amax`: compiled, its gradient looks for a rounded maximum, and can divide by zero.
        return places.mean(1) if self._settings.reward_pooling == "mean" else places.max(1).values

    def forward(
        self, stack: Tensor, action: Tensor, noise: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """One imagined step: the next stack, the reward, and the chance of going on."""
        *skips, middle = self.encode(stack, action)
        if self._settings.stochastic:
            middle = self.latent(middle, self.prior.sample(middle, noise))
        pixels, logits, end = self.decode(stack, action, skips, middle)
        if self._settings.dream_reward == "expected":
            losing, _, gaining = logits.softmax(-1).unbind(-1)
            reward = gaining - losing
        else:
            reward = logits.argmax(-1) - 1.0
        after = self.frames.push(stack, pixels.likeliest())
        return after, reward, None if end is None else (-end).sigmoid()
