"""Gymnasium's CarRacing, which spends nearly all of a step on drawing."""

from typing import Any

import gymnasium as gym

from foreplan.core.extras import require_extra
from foreplan.envs.game import Game, Held

PREFIX = "CarRacing-"


class CarRacing(Game):
    def __init__(self, name: str, repeat: int, limit: int | None) -> None:
        require_extra("box2d", "CarRacing", "Box2D", "pygame")
        env: Any = gym.make(name, -1, disable_env_checker=True)
        super().__init__(env, repeat, limit or gym.spec(name).max_episode_steps or 0)
        self._draw = self._core._render
        self._core._render = lambda mode: None

    def _begin(self, seed: int | None, options: dict[str, Any] | None) -> Any:
        self.env.reset(seed=seed, options=options)
        return self._draw("state_pixels")

    def _hold(self, action: Any, steps: int) -> Held:
        total, taken, terminated = 0.0, 0, False
        while taken < steps and not terminated:
            _, reward, terminated, _, _ = self.env.step(action)
            total, taken = total + float(reward), taken + 1
        return Held(self._draw("state_pixels"), total, terminated, False, taken)
