"""Gymnasium's CarRacing, which spends nearly all of a step on drawing."""

from math import dist
from typing import Any

import gymnasium as gym

from foreplan.core.extras import require_extra
from foreplan.envs.game import Game, Held

PREFIX = "CarRacing-"
_SIGHT = 790  # pixels from the car to the window's farthest corner
_LARGEST_POLYGON = 25  # across, in the game's units


class CarRacing(Game):
    def __init__(self, name: str, repeat: int, limit: int | None) -> None:
        require_extra("box2d", "CarRacing", "Box2D", "pygame")
        env: Any = gym.make(name, -1, disable_env_checker=True)
        super().__init__(env, repeat, limit or gym.spec(name).max_episode_steps or 0)
        core = self._core
        self._render, self._polygon = core._render, core._draw_colored_polygon
        core._render, core._draw_colored_polygon = self._draw, self._polygon_if_near
        self._wants_frame = True

    def _draw(self, mode: str) -> Any:
        if not self._wants_frame:
            return None
        self._car = tuple(self._core.car.hull.position)
        return self._render(mode)

    def _polygon_if_near(
        self, surface: Any, corners: Any, colour: Any, zoom: float, *view: Any, clip: bool = True
    ) -> None:
        """The game turns every polygon of the track before it sees that most are out of sight."""
        if not clip or dist(corners[0], self._car) < _SIGHT / zoom + _LARGEST_POLYGON:
            self._polygon(surface, corners, colour, zoom, *view, clip)

    def _begin(self, seed: int | None, options: dict[str, Any] | None) -> Any:
        self._wants_frame = True
        return self.env.reset(seed=seed, options=options)[0]

    def _hold(self, action: Any, steps: int) -> Held:
        total, taken, terminated = 0.0, 0, False
        while taken < steps and not terminated:
            taken += 1
            self._wants_frame = taken == steps
            frame, reward, terminated, _, _ = self.env.step(action)
            total += float(reward)
        self._wants_frame = True
        frame = self._draw("state_pixels") if frame is None else frame
        return Held(frame, total, terminated, False, taken)
