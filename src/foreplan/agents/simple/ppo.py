"""The policy with its value, and PPO on a batch of rollouts, real or dreamt."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from foreplan.agents.simple.blocks import convolve
from foreplan.agents.simple.config import SimPLeSettings
from foreplan.agents.simple.frames import Frames
from foreplan.core.errors import SettingsError


class ActorCritic(nn.Module):
    def __init__(self, settings: SimPLeSettings, frames: Frames, actions: int) -> None:
        super().__init__()
        self.frames, self.convs = frames, nn.ModuleList()
        self._patch = patch = settings.patch_size
        width, sides = settings.frames * patch**2 * frames.channels, list(frames.grid(patch))
        for channels, kernel, stride in settings.policy_convs:
            self.convs.append(nn.Conv2d(width, channels, kernel, stride))
            width, sides = channels, [(side - kernel) // stride + 1 for side in sides]
        if min(sides) < 1:
            raise SettingsError(
                "agent.policy_convs leave nothing of the image; raise env.image_size"
            )
        self.hidden = nn.Linear(width * sides[0] * sides[1], settings.policy_width)
        self.head = nn.Linear(settings.policy_width, actions + 1)
        for layer in (*self.convs, self.hidden, self.head):
            weight, bias = layer.parameters()
            nn.init.orthogonal_(weight, 0.01 if layer is self.head else 2**0.5)
            nn.init.zeros_(bias)

    def forward(self, stack: Tensor) -> tuple[Tensor, Tensor]:
        """The actions' logits, and the value."""
        maps = self.frames(stack, self._patch)
        for conv in self.convs:
            maps = convolve(conv, maps).relu()
        outputs = self.head(self.hidden(maps.flatten(1)).relu()).float()
        return outputs[:, :-1], outputs[:, -1]


class Rollouts(NamedTuple):
    """Time first. The policy's outputs are from before any update on them."""

    stacks: Tensor  # [T + 1, B, ...]
    logits: Tensor  # [T + 1, B, action]
    values: Tensor  # [T + 1, B]
    choices: Tensor  # [T, B], counted from zero
    rewards: Tensor  # [T, B]
    continuations: Tensor  # [T, B]
    weights: Tensor  # [T, B]: zero for padding, and in a dream the chance of still being alive


class Samples(NamedTuple):
    stacks: Tensor
    choices: Tensor
    log_chances: Tensor
    advantages: Tensor
    targets: Tensor
    weights: Tensor


def advantages(rollouts: Rollouts, discount: float, gae_lambda: float) -> Tensor:
    """Generalised advantage estimates, bootstrapped from the value where a rollout stops."""
    carried = discount * rollouts.continuations
    errors = rollouts.rewards + carried * rollouts.values[1:] - rollouts.values[:-1]
    estimates = errors * (rollouts.weights > 0)
    for time in reversed(range(len(estimates) - 1)):
        estimates[time] += gae_lambda * carried[time] * estimates[time + 1]
    return estimates


def samples(settings: SimPLeSettings, rollouts: Rollouts) -> Samples:
    raw = advantages(rollouts, settings.discount, settings.gae_lambda)
    weights = rollouts.weights / rollouts.weights.mean()
    centred = raw - (raw * weights).mean()
    normalised = centred / ((centred.square() * weights).mean().sqrt() + 1e-6)
    log_chances = _of(rollouts.logits[:-1].log_softmax(-1), rollouts.choices)
    targets = raw + rollouts.values[:-1]
    parts = rollouts.stacks[:-1], rollouts.choices, log_chances, normalised, targets, weights
    return Samples(*(part.flatten(0, 1) for part in parts))


def losses(
    settings: SimPLeSettings, policy: Callable[[Tensor], tuple[Tensor, Tensor]], batch: Samples
) -> dict[str, Tensor]:
    logits, values = policy(batch.stacks)
    log_chances = logits.log_softmax(-1)
    ratio = (_of(log_chances, batch.choices) - batch.log_chances).exp()
    clipped = ratio.clamp(1 - settings.clip, 1 + settings.clip)
    gain = torch.minimum(ratio * batch.advantages, clipped * batch.advantages)
    entropy = -(log_chances.exp() * log_chances).sum(-1)
    error = (values - batch.targets).square()
    total = settings.value_weight * error - gain - settings.entropy_weight * entropy
    terms = {"total": total, "value": error, "entropy": entropy}
    return {name: (term * batch.weights).mean() for name, term in terms.items()}


def _of(log_chances: Tensor, choices: Tensor) -> Tensor:
    return log_chances.gather(-1, choices[..., None])[..., 0]
