"""Logged episodes, from whatever file, before any agent has read them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foreplan.core.actions import ActionSpace, BoxActions
from foreplan.core.episode import Episode
from foreplan.core.errors import DataError, EnvError
from foreplan.core.observations import Observation, ObservationSpace, stack
from foreplan.data.ends import Flags, true_ends

ActionKind = Literal["continuous", "discrete"]

_MOST_CHOICES = 1000
_LARGEST_FLOAT32 = 3.4e38
_BOUND_TOLERANCE = 1e-3  # of the range, for rounding in the logs
_LAST_REWARD_MOVED = (
    "The logs have no next observation, so the reward on a row that ends the task counts for the "
    "step before it."
)


class LoggedEpisode(NamedTuple):
    observations: Any  # an array [T + 1, ...], or Dicts and Tuples of them
    actions: NDArray[Any]  # [T, ...]
    rewards: NDArray[Any] | None
    terminated: bool


@dataclass
class Logs:
    episodes: list[LoggedEpisode]
    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]
    notes: list[str] = field(default_factory=list)


class Steps(NamedTuple):
    """One row per step, in order: an observation, the action taken on it, and what that earned."""

    observations: NDArray[Any]
    actions: NDArray[Any]  # [row, size]
    rewards: NDArray[Any] | None
    next_observations: NDArray[Any] | None
    flags: Mapping[str, Flags]  # by role
    is_last: NDArray[np.bool_]  # of its episode


def used_rows(is_last: NDArray[np.bool_], has_next: bool) -> NDArray[np.bool_]:
    """Without next observations, an episode's last row gives only its observation."""
    return np.ones_like(is_last) if has_next else ~is_last


def first_unusable(values: NDArray[Any], used: NDArray[np.bool_] | bool = True) -> int | None:
    """The first row with something that float32 cannot hold."""
    if values.dtype.kind != "f":
        return None
    bad = ~(abs(values.reshape(len(values), -1)) < _LARGEST_FLOAT32).all(1) & used
    return int(bad.argmax()) if bad.any() else None


def with_breaks(steps: Steps) -> Steps:
    """An episode also ends where the next row does not go on from this one."""
    if steps.next_observations is None:
        return steps
    if steps.next_observations.shape != steps.observations.shape:
        raise DataError("the next observations do not have the shape of the observations")
    jumps = (steps.next_observations[:-1] != steps.observations[1:]).reshape(
        len(steps.is_last) - 1, int(np.prod(steps.observations.shape[1:]))
    )
    return steps._replace(is_last=steps.is_last | np.append(jumps.any(1), True))


def as_logs(steps: Steps, kind: ActionKind) -> Logs:
    has_next, episodes = steps.next_observations is not None, []
    terminated, notes = true_ends(steps.flags, steps.is_last)
    if steps.rewards is not None and not has_next:
        # A goal's reward or a crash's cost must not go with the step whose outcome is unknown.
        rewards = steps.rewards.astype(float).ravel()
        last = np.nan_to_num(rewards[1:], posinf=0, neginf=0) * terminated[1:]
        steps = steps._replace(rewards=rewards + np.append(last, 0))
        notes += [_LAST_REWARD_MOVED] * bool(last.any())
    for first, end in pairwise([0, *(np.flatnonzero(steps.is_last) + 1)]):
        observations, stop = steps.observations[first:end], end if has_next else end - 1
        if steps.next_observations is not None:
            observations = np.concatenate([observations, steps.next_observations[end - 1 : end]])
        if stop > first:
            paid = None if steps.rewards is None else steps.rewards[first:stop]
            ended = bool(terminated[end - 1])
            episodes.append(LoggedEpisode(observations, steps.actions[first:stop], paid, ended))
    if not episodes:
        raise DataError(
            "no episode has two rows, so the logs hold no step; check the episode and end columns"
        )
    shape, is_image = steps.observations.shape[1:], steps.observations.ndim > 2
    observation_space: gym.Space[Any] = gym.spaces.Box(-np.inf, np.inf, shape, np.float64)
    if is_image and steps.observations.dtype == np.uint8:
        observation_space = gym.spaces.Box(0, 255, shape, np.uint8)
    taken = np.concatenate([episode.actions for episode in episodes])
    return Logs(episodes, observation_space, _covered(taken.astype(float), kind), notes)


def _covered(actions: NDArray[Any], kind: ActionKind) -> gym.Space[Any]:
    """A controller stays within the actions that the logs show."""
    low, high = actions.min(0), actions.max(0)
    if kind == "continuous":
        return gym.spaces.Box(low, high, dtype=np.float64)
    if actions.shape[1] > 1 or (actions % 1).any() or high[0] - low[0] >= _MOST_CHOICES:
        raise DataError(f"discrete actions are one column of up to {_MOST_CHOICES} whole numbers")
    if len(np.unique(actions)) <= high[0] - low[0]:
        raise DataError(
            f"the discrete actions skip a number between {low[0]:g} and {high[0]:g}, which a "
            "controller could then choose untried; number them without gaps"
        )
    return gym.spaces.Discrete(int(high[0] - low[0]) + 1, start=int(low[0]))


def encode_logs(
    logs: Logs,
    observations: ObservationSpace,
    actions: ActionSpace,
    reward: Callable[[Tensor, Tensor, Tensor], Tensor] | None,
) -> list[Episode]:
    """As a run with these spaces stores them. `reward` replaces any logged one."""
    episodes = []
    for number, logged in enumerate(logs.episodes):
        try:
            seen, taken = _observations(logged, observations), _actions(logged.actions, actions)
        except EnvError as error:
            raise DataError(f"episode {number} of the logs does not fit: {error}") from None
        if reward is not None:
            values = seen["vector"] if "vector" in seen else seen["image"]
            rewards = reward(values[:-1], taken, values[1:]).double()
        elif logged.rewards is not None:
            rewards = torch.tensor(logged.rewards, dtype=torch.float64).reshape(len(taken))
        else:
            raise DataError(
                "the logs have no reward; name its column with --reward, or give a function: "
                "--reward-function module:name, or fp.fit(..., reward=function)"
            )
        if (step := first_unusable(rewards.numpy())) is not None:
            raise DataError(f"the reward is {rewards[step]} at step {step} of episode {number}")
        episodes.append(Episode(seen, taken, rewards, logged.terminated, len(taken), number))
    return episodes


def _observations(logged: LoggedEpisode, space: ObservationSpace) -> Observation:
    values = logged.observations
    if isinstance(values, np.ndarray) and all(part.kind == "numbers" for part in space.parts):
        vectors = torch.tensor(values.reshape(len(values), -1), dtype=torch.float32)
        if vectors.shape[1] != space.vector_size:
            raise EnvError(
                f"its observations have {vectors.shape[1]} numbers, and the environment's have "
                f"{space.vector_size}"
            )
        if (step := first_unusable(vectors.numpy())) is not None:
            raise EnvError(f"observation {step} is not finite")
        return {"vector": vectors}
    return stack([space.encode(_at(values, time)) for time in range(len(logged.actions) + 1)])


def _at(values: Any, time: int) -> Any:
    if isinstance(values, Mapping):
        return {key: _at(inner, time) for key, inner in values.items()}
    if isinstance(values, Sequence):
        return tuple(_at(inner, time) for inner in values)
    return values[time]


def _actions(logged: NDArray[Any], space: ActionSpace) -> Tensor:
    values = logged.reshape(len(logged), -1).astype(float)
    if isinstance(space, BoxActions):
        low, high = np.array(space.low), np.array(space.high)
        slack = _BOUND_TOLERANCE * np.nan_to_num(high - low, posinf=0)
        if values.shape[1] != space.size:
            raise EnvError(f"its actions have {values.shape[1]} numbers, not {space.size}")
        inside = ((values >= low - slack) & (values <= high + slack)).all(1)
        actions = torch.tensor(values.clip(low, high), dtype=torch.float32)
    else:
        choices = np.arange(space.start, space.start + space.size)
        inside = np.isin(values[:, 0], choices) & (values.shape[1] == 1)
        actions = torch.tensor(values[:, 0]).long()
    if not inside.all():
        step = inside.argmin()
        raise EnvError(f"action {step}, {values[step].tolist()}, is outside the action space")
    return actions
