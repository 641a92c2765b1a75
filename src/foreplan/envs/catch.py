"""A tiny pixel game, for trying an agent in seconds."""

from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

_CELLS, _CELL_PIXELS = 8, 2


class Catch(gym.Env[NDArray[np.uint8], np.int64]):
    """Balls fall from random columns. Catching one pays 1, and missing it −1."""

    def __init__(self, render_mode: str | None = None) -> None:
        side = _CELLS * _CELL_PIXELS
        self.observation_space = gym.spaces.Box(0, 255, (side, side, 1), np.uint8)
        self.action_space = gym.spaces.Discrete(3)  # left, stay, right
        self._paddle = self._row = self._column = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[NDArray[np.uint8], dict[str, Any]]:
        super().reset(seed=seed)
        self._paddle = _CELLS // 2  # the middle of its three cells
        self._drop()
        return self._draw(), {}

    def step(self, action: np.int64) -> tuple[NDArray[np.uint8], float, bool, bool, dict[str, Any]]:
        self._paddle = min(max(self._paddle + int(action) - 1, 1), _CELLS - 2)
        self._row, reward = self._row + 1, 0.0
        if self._row == _CELLS - 1:
            reward = 1.0 if abs(self._column - self._paddle) <= 1 else -1.0
            self._drop()
        return self._draw(), reward, False, False, {}

    def _drop(self) -> None:
        self._row, self._column = 0, int(self.np_random.integers(_CELLS))

    def _draw(self) -> NDArray[np.uint8]:
        cells = np.zeros((_CELLS, _CELLS, 1), np.uint8)
        cells[-1, self._paddle - 1 : self._paddle + 2] = 128
        cells[self._row, self._column] = 255
        return cells.repeat(_CELL_PIXELS, 0).repeat(_CELL_PIXELS, 1)
