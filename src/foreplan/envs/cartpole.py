"""The cart-pole of Barto, Sutton and Anderson with a continuous force, as in mbrl-lib."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv

FULL_FORCE = 10.0


class ContinuousCartPole(CartPoleEnv):
    """Gymnasium's CartPole, pushed with 10 N times an action in [−1, 1]."""

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode=render_mode)
        self._push_right = self.action_space
        self.action_space = gym.spaces.Box(-1, 1, (1,))

    def step(self, action: Any) -> Any:
        self.force_mag = FULL_FORCE * float(np.asarray(action).item())
        # The parent checks its action against `action_space`.
        continuous, self.action_space = self.action_space, self._push_right
        try:
            return super().step(1)  # type: ignore[no-untyped-call]
        finally:
            self.action_space = continuous
