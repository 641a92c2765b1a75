"""What candidates are drawn from: a Gaussian for Box actions, a categorical for Discrete ones.

Candidates are [episode, candidate, time, size]; a Discrete action is one-hot.
"""

from abc import ABC, abstractmethod
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from foreplan.core.actions import ActionSpace, BoxActions, DiscreteActions
from foreplan.planning.noise import to_uniform, truncate

Sampling = Literal["clipped", "truncated"]


class Belief(NamedTuple):
    """Each is [episode, time, size]. For Discrete actions the mean holds probabilities."""

    mean: Tensor
    std: Tensor


class Proposal(ABC):
    centre: Tensor  # [size], the mean of a cold start
    scale: Tensor  # [size], the unit of every spread setting
    unit: Tensor  # [size], the scale where it is not zero, to divide by
    noise_size: int

    @abstractmethod
    def draw(self, belief: Belief, noise: Tensor, sampling: Sampling) -> Tensor:
        """Candidates from standard normal noise [episode, candidate, time, noise_size]."""

    @abstractmethod
    def draw_uniform(self, noise: Tensor) -> Tensor:
        """Candidates spread evenly over the action space."""

    @abstractmethod
    def reopen(self, mean: Tensor) -> Tensor:
        """A finished search's mean, fit to start another search."""

    @abstractmethod
    def with_spread(self, mean: Tensor, std: Tensor, floor: float, ceiling: float | None) -> Belief:
        """The belief, with its spread kept within limits that are in units of `scale`."""

    @abstractmethod
    def confine(self, candidates: Tensor) -> Tensor: ...

    @abstractmethod
    def to_actions(self, candidates: Tensor) -> Tensor: ...

    @abstractmethod
    def from_actions(self, actions: Tensor) -> Tensor: ...

    def admit(self, actions: Tensor) -> Tensor:
        """Actions from elsewhere, brought within the space."""
        return self.to_actions(self.confine(self.from_actions(actions)))


class Gaussian(Proposal):
    def __init__(self, space: BoxActions, device: torch.device) -> None:
        self.low, self.high, self.centre, self.scale = space.bounds(device)
        self.unit = torch.where(self.scale > 0, self.scale, 1)
        self.noise_size = space.size

    def draw(self, belief: Belief, noise: Tensor, sampling: Sampling) -> Tensor:
        mean, std = belief
        if sampling == "truncated":
            room = torch.minimum(mean - self.low, self.high - mean).clamp(min=0)
            std, noise = torch.minimum(std, room / 2), truncate(noise)
        return torch.addcmul(mean[:, None], std[:, None], noise)

    def draw_uniform(self, noise: Tensor) -> Tensor:
        return torch.addcmul(self.centre, self.scale, to_uniform(noise))

    def reopen(self, mean: Tensor) -> Tensor:
        return mean

    def with_spread(self, mean: Tensor, std: Tensor, floor: float, ceiling: float | None) -> Belief:
        if not floor and ceiling is None:
            return Belief(mean, std)
        highest = None if ceiling is None else ceiling * self.scale
        return Belief(mean, std.clamp(floor * self.scale, highest))

    def confine(self, candidates: Tensor) -> Tensor:
        return candidates.clamp(self.low, self.high)

    def to_actions(self, candidates: Tensor) -> Tensor:
        return candidates

    def from_actions(self, actions: Tensor) -> Tensor:
        return actions


class Categorical(Proposal):
    def __init__(self, space: DiscreteActions, device: torch.device) -> None:
        self.start, self.size = space.start, space.size
        self.centre = torch.full((space.size,), 1 / space.size, dtype=torch.float32, device=device)
        self.scale = self.unit = torch.ones_like(self.centre)
        self.noise_size = 1

    def draw(self, belief: Belief, noise: Tensor, sampling: Sampling) -> Tensor:
        return self._choose(belief.mean[:, None], noise)

    def draw_uniform(self, noise: Tensor) -> Tensor:
        return self._choose(self.centre, noise)

    def _choose(self, probabilities: Tensor, noise: Tensor) -> Tensor:
        # Inverting the cumulative sum lets coloured noise hold an action for several steps.
        thresholds = probabilities.cumsum(-1)[..., :-1] * 2 - 1
        return self.from_actions((to_uniform(noise) > thresholds).sum(-1) + self.start)

    def reopen(self, mean: Tensor) -> Tensor:
        # Probabilities are the spread too: left near 0 and 1, no other plan would be tried.
        return (mean + self.centre) / 2

    def with_spread(self, mean: Tensor, std: Tensor, floor: float, ceiling: float | None) -> Belief:
        mean = torch.lerp(mean, self.centre, min(floor, 1))
        return Belief(mean, (mean * (1 - mean)).clamp(min=0).sqrt())

    def confine(self, candidates: Tensor) -> Tensor:
        return candidates

    def to_actions(self, candidates: Tensor) -> Tensor:
        return candidates.argmax(-1) + self.start

    def from_actions(self, actions: Tensor) -> Tensor:
        return F.one_hot(actions.long() - self.start, self.size).float()


def proposal_for(space: ActionSpace, device: torch.device) -> Proposal:
    return Gaussian(space, device) if isinstance(space, BoxActions) else Categorical(space, device)
