"""Action spaces, as settings that a run can store.

Inside foreplan a Box action is a float32 vector [..., size] in the environment's own units, and a
Discrete action is the environment's own integer, int64 [...].
"""

from typing import Annotated, Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from pydantic import ConfigDict, Field, PositiveInt
from torch import Tensor

from foreplan.core.errors import EnvError, ModelError, SettingsError
from foreplan.core.settings import Settings

# Environments often write "no bound" as the largest float32.
_NO_BOUND = 1e30


class Bounds(NamedTuple):
    """Each is [size]. `scale` is half the range, or 1 where a side has no bound."""

    low: Tensor
    high: Tensor
    centre: Tensor
    scale: Tensor


class BoxActions(Settings):
    model_config = ConfigDict(allow_inf_nan=True, ser_json_inf_nan="strings")

    kind: Literal["box"] = "box"
    low: tuple[float, ...]
    high: tuple[float, ...]
    shape: tuple[int, ...]
    dtype: Literal["float16", "float32", "float64"] = "float32"

    @property
    def size(self) -> int:
        return len(self.low)

    @property
    def is_bounded(self) -> bool:
        return max(map(abs, self.low + self.high)) < _NO_BOUND

    def within(self, other: object) -> bool:
        if not isinstance(other, BoxActions) or other.size != self.size:
            return False
        ends = np.array([other.low, self.low, self.high, other.high], np.float32)
        return bool((ends[:-1] <= ends[1:]).all())

    def bounds(self, device: torch.device) -> Bounds:
        low, high = np.array(self.low), np.array(self.high)
        has_low, has_high = low > -_NO_BOUND, high < _NO_BOUND
        near = np.where(has_low, low, np.where(has_high, high - 2, -1))
        far = np.where(has_high, high, near + 2)
        parts = low, high, (near + far) / 2, (far - near) / 2
        return Bounds(*(torch.tensor(part, dtype=torch.float32, device=device) for part in parts))

    def to_env(self, actions: Tensor) -> list[Any]:
        """Each row as the environment takes it."""
        # A float64 bound may lie just inside its float32 neighbour.
        inside = np.minimum(np.maximum(actions.cpu().numpy(), self.low), self.high).astype(
            self.dtype
        )
        if not np.isfinite(inside).all():
            raise ModelError("the action is not finite; check the model and its policy for NaN")
        return [row.reshape(self.shape) for row in inside]

    def from_env(self, action: Any) -> Tensor:
        """One action, brought within the bounds."""
        values = np.asarray(action, np.float64).ravel()
        if len(values) != self.size or not np.isfinite(values).all():
            raise EnvError(f"an action must be {self.size} finite numbers, not {action!r}")
        return torch.from_numpy(values.clip(self.low, self.high)).float()

    def as_gym(self) -> gym.Space[Any]:
        low, high = (
            np.array(side, self.dtype).reshape(self.shape) for side in (self.low, self.high)
        )
        return gym.spaces.Box(low, high, dtype=low.dtype.type)


class DiscreteActions(Settings):
    kind: Literal["discrete"] = "discrete"
    size: PositiveInt
    start: int = 0

    def within(self, other: object) -> bool:
        return (
            isinstance(other, DiscreteActions)
            and other.start <= self.start <= other.start + other.size - self.size
        )

    def to_env(self, actions: Tensor) -> list[Any]:
        return list(actions.cpu().numpy())

    def from_env(self, action: Any) -> Tensor:
        if (choice := np.asarray(action).item()) not in range(self.start, self.start + self.size):
            raise EnvError(f"the action {action!r} is not in {self.as_gym()}")
        return torch.tensor(int(choice))

    def as_gym(self) -> gym.Space[Any]:
        return gym.spaces.Discrete(self.size, start=self.start)


ActionSpace = Annotated[BoxActions | DiscreteActions, Field(discriminator="kind")]


def describe_actions(space: gym.Space[Any]) -> ActionSpace:
    if isinstance(space, gym.spaces.Discrete):
        return DiscreteActions(size=int(space.n), start=int(space.start))
    if isinstance(space, gym.spaces.Box) and np.issubdtype(space.low.dtype, np.floating):
        return BoxActions(
            low=space.low.ravel().tolist(),
            high=space.high.ravel().tolist(),
            shape=space.shape,
            dtype=str(space.dtype),
        )
    raise SettingsError(
        f"actions must be a Gymnasium Box of floats or a Discrete, not {space!r}; "
        "wrap the environment so that it takes one of those"
    )
