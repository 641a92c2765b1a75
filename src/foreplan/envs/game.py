"""What the video games share: they hold an action themselves, and draw only the frames needed."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import gymnasium as gym

from foreplan.envs.wrappers import SIMULATOR_STEPS


class Held(NamedTuple):
    frame: Any
    reward: float
    terminated: bool
    truncated: bool
    steps: int


class Game(gym.Wrapper[Any, Any, Any, Any], ABC):
    def __init__(self, env: gym.Env[Any, Any], repeat: int, limit: int) -> None:
        super().__init__(env)
        self.limit, self._repeat, self._steps = limit, repeat, 0  # in simulator steps
        self._core: Any = env.unwrapped

    @abstractmethod
    def _begin(self, seed: int | None, options: dict[str, Any] | None) -> Any:
        """Start an episode, and give its first frame."""

    @abstractmethod
    def _hold(self, action: Any, steps: int) -> Held: ...

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        self._steps = 0
        return self._begin(seed, options), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        held = self._hold(action, min(self._repeat, self.limit - self._steps))
        self._steps += held.steps
        truncated = held.truncated or self._steps >= self.limit
        return held.frame, held.reward, held.terminated, truncated, {SIMULATOR_STEPS: held.steps}
