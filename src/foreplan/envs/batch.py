"""Gymnasium environments that step together, as tensors."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import torch
from torch import Tensor

from foreplan.core.actions import ActionSpace
from foreplan.core.errors import EnvError, cause_of
from foreplan.core.observations import Observation, ObservationSpace, stack
from foreplan.core.protocols import Transition
from foreplan.envs.make import EnvSettings, make_env
from foreplan.envs.wrappers import SIMULATOR_STEPS


class EpisodeError(EnvError):
    """An environment failed in the episode that has this seed."""

    seed: int
    episode: int  # its number, where the caller has one


class GymBatch:
    """Makes environments as they are needed, and keeps them for later episodes."""

    def __init__(
        self, settings: EnvSettings, observations: ObservationSpace, actions: ActionSpace
    ) -> None:
        self._settings, self._observations, self._actions = settings, observations, actions
        self._envs: dict[int, gym.Env[Any, Any]] = {}

    def reset(self, seeds: Sequence[int], live: Sequence[bool]) -> Observation:
        self._seeds, self._decisions = seeds, 0
        first = {}
        for row in _rows(live):
            if row not in self._envs:
                self._envs[row] = make_env(self._settings)
            with self._blame(row):
                observation, _ = self._envs[row].reset(seed=seeds[row])
                first[row] = self._observations.encode(observation)
        filler = next(iter(first.values()))
        self._latest = [first.get(row, filler) for row in range(len(seeds))]
        return stack(self._latest)

    def step(self, action: Tensor, live: Sequence[bool]) -> Transition:
        self._decisions += 1
        outcomes, actions = [(0.0, False, False, 0)] * len(live), self._actions.to_env(action)
        for row in _rows(live):
            with self._blame(row):
                observation, reward, terminated, truncated, info = self._envs[row].step(
                    actions[row]
                )
                if not math.isfinite(reward):
                    raise EnvError(f"the reward is {reward}")
                self._latest[row] = self._observations.encode(observation)
                outcomes[row] = float(reward), terminated, truncated, info[SIMULATOR_STEPS]
        rewards, *others = zip(*outcomes, strict=True)
        return Transition(
            stack(self._latest),
            torch.tensor(rewards, dtype=torch.float64),
            *map(torch.tensor, others),
        )

    def env(self, row: int) -> gym.Env[Any, Any]:
        return self._envs[row]

    def close(self) -> None:
        while self._envs:
            self._envs.popitem()[1].close()

    @contextmanager
    def _blame(self, row: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            when = f"decision {self._decisions}" if self._decisions else "the reset"
            failure = EpisodeError(
                f"{self._settings.id} failed at {when} of the episode with seed "
                f"{self._seeds[row]}: {cause_of(error)}"
            )
            failure.seed = self._seeds[row]
            raise failure from error


def _rows(live: Sequence[bool]) -> list[int]:
    return [row for row, is_live in enumerate(live) if is_live]
