"""ViZDoom's scenarios, seen through the screen alone."""

import importlib
from contextlib import chdir
from tempfile import TemporaryDirectory
from threading import Lock
from typing import Any

import gymnasium as gym

from foreplan.core.extras import require_extra
from foreplan.envs.game import Game, Held

PREFIX = "Vizdoom"
TAKE_COVER = "VizdoomTakeCover-v1"
_MOST_TICS = 2100  # for a scenario with no timeout of its own; a minute of play
_starting = Lock()  # the working directory is shared by all threads


class Doom(Game):
    def __init__(self, name: str, repeat: int, limit: int | None) -> None:
        require_extra("doom", "Doom", "vizdoom")
        importlib.import_module("vizdoom.gymnasium_wrapper")
        env: Any = gym.make(name, disable_env_checker=True, screen_resolution="RES_160X120")
        self._engine = env.unwrapped.game
        super().__init__(env, repeat, limit or self._engine.get_episode_timeout() or _MOST_TICS)
        self.observation_space = env.observation_space["screen"]
        self._litter = TemporaryDirectory(prefix="foreplan-doom-")

    def _begin(self, seed: int | None, options: dict[str, Any] | None) -> Any:
        if not self._engine.is_running():
            # The engine writes its files where it starts.
            with _starting, chdir(self._litter.name):
                self._engine.init()
        self._frame = self.env.reset(seed=seed, options=options)[0]["screen"]
        return self._frame

    def _hold(self, action: Any, steps: int) -> Held:
        self._core.frame_skip, before = steps, self._engine.get_episode_time()
        observation, reward, over, timed_out, _ = self.env.step(action)
        if not over:  # the engine draws nothing once it is
            self._frame = observation["screen"]
        # A timeout sets both flags, and is no death.
        tics = self._engine.get_episode_time() - before
        return Held(self._frame, float(reward), over and not timed_out, timed_out, tics)

    def close(self) -> None:
        super().close()
        self._litter.cleanup()
