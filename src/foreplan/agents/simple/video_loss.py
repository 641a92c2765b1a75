"""The video model's loss over a window, with scheduled sampling."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foreplan.agents.simple.config import SimPLeSettings
from foreplan.agents.simple.video import VideoModel
from foreplan.data.store import Windows
from foreplan.nn.shifts import shifted

_LATENT_NOISE = 0.2


class Chances(NamedTuple):
    """What one step's latent needs drawn. All are [batch, bit] unless said."""

    jitter: Tensor
    flipped: Tensor
    hard: Tensor  # else the bit keeps its tanh
    from_prior: Tensor
    prior_noise: Tensor  # [batch, token × pattern]
    given: Tensor  # [batch]; else the step gets no latent


class StepLoss(nn.Module):
    """Each term for one predicted frame, [batch], and that frame."""

    def __init__(self, settings: SimPLeSettings, model: VideoModel) -> None:
        super().__init__()
        self._settings, self.model = settings, model

    def forward(
        self,
        stack: Tensor,
        action: Tensor,
        target: Tensor,
        reward: Tensor,
        ended: Tensor,
        chances: Chances,
        dropout: torch.Generator | None,
    ) -> tuple[dict[str, Tensor], Tensor]:
        settings, model, terms = self._settings, self.model, {}
        *skips, middle = model.encode(stack, action, dropout)
        if settings.stochastic:
            seen = model.frames(torch.stack([stack[:, -1], target], 1), model.posterior.patch)
            values = model.posterior(seen, model.action_features(action))
            terms["prior"] = model.prior.surprise(middle, values)
            informed = model.latent(middle, self._bits(values, middle, chances))
            middle = torch.where(chances.given[:, None, None, None], informed, middle)
        pixels, reward_logits, end = model.decode(stack, action, skips, middle, dropout)
        # Clipped, so that the easy background stops drawing on the gradient.
        terms["pixels"] = (pixels.surprise(target) - settings.loss_clip).relu().mean((1, 2, 3))
        terms["reward"] = F.cross_entropy(reward_logits, reward.sign().long() + 1, reduction="none")
        if end is not None:
            terms["end"] = F.binary_cross_entropy_with_logits(end, ended.float(), reduction="none")
        return terms, pixels.likeliest()

    def _bits(self, values: Tensor, middle: Tensor, chances: Chances) -> Tensor:
        soft = (values + chances.jitter).tanh()
        hard = soft + (torch.where(soft > 0, 1, -1) - soft).detach()  # straight through
        bits = torch.where(chances.hard, torch.where(chances.flipped, -hard, hard), soft)
        if not self._settings.prior_share:
            return bits
        drawn = self.model.prior.sample(middle.detach(), chances.prior_noise)
        return torch.where(chances.from_prior, drawn, bits)


def window_losses(
    settings: SimPLeSettings,
    model: VideoModel,
    step_loss: Callable[..., tuple[dict[str, Tensor], Tensor]],
    windows: Windows,
    weights: Tensor,
    updates: int,
    source: torch.Generator,
) -> dict[str, Tensor]:
    images = windows.observations["image"]
    if settings.image_shift:  # a window moves as one
        moved = shifted(images.movedim(0, 3).flatten(3), settings.image_shift, source)
        images = moved.unflatten(3, (len(images), -1)).movedim(3, 0)
    frames = model.frames.from_images(images)
    [stack], targets = model.frames.stacks(frames[: settings.frames]), frames[settings.frames :]
    progress = updates / settings.warm_up_updates
    own_share = _ramp(progress) * 0.01 ** max(1 - 4 * progress, 0)
    dropout = source if settings.dropout or settings.middle_dropout else None
    steps = []
    for action, target, reward, ended in zip(
        windows.actions, targets, windows.rewards, windows.terminated, strict=True
    ):
        chances = _draw_chances(settings, len(stack), progress, source)
        terms, own = step_loss(stack, action, target, reward, ended, chances, dropout)
        steps.append(terms)
        fed_back = torch.rand(len(stack), 1, 1, 1, generator=source, device=source.device)
        stack = model.frames.push(stack, torch.where(fed_back < own_share, own, target))
    share = weights * windows.valid[1:] / windows.valid[1:].sum()
    means = {name: (torch.stack([step[name] for step in steps]) * share).sum() for name in steps[0]}
    factors = {"pixels": settings.pixel_weight, "prior": settings.prior_weight}
    total = torch.stack([factors.get(name, 1) * mean for name, mean in means.items()]).sum()
    return {"total": total, **means}


def _ramp(progress: float) -> float:
    return 0.01 + 0.99 * min(progress, 1)


def _draw_chances(
    settings: SimPLeSettings, batch: int, progress: float, source: torch.Generator
) -> Chances:
    def happens(chance: float, *shape: int) -> Tensor:
        return torch.rand(batch, *shape, generator=source, device=source.device) < chance

    def normal(size: int) -> Tensor:
        return torch.randn(batch, size, generator=source, device=source.device)

    bits = settings.tokens * settings.token_bits
    return Chances(
        _LATENT_NOISE * normal(bits).clamp(-2, 2),
        happens(settings.bit_flips, bits),
        happens(_ramp(progress), bits),
        happens(settings.prior_share * _ramp(progress), bits),
        normal(settings.tokens * 2**settings.token_bits),
        happens(settings.latent_share * _ramp(2 * progress)),
    )
