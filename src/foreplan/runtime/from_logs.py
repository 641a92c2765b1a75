"""The settings of a run that starts from logs, and those logs as its episodes."""

import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from foreplan.core.actions import BoxActions
from foreplan.core.episode import Episode
from foreplan.core.errors import DataError
from foreplan.core.functions import find_function
from foreplan.data.log_files import LogFile
from foreplan.data.logs import ActionKind, encode_logs
from foreplan.data.roles import SORTED_BY_NAME
from foreplan.envs.make import NO_SIMULATOR, EnvName, EnvSettings, env_id
from foreplan.planning.callbacks import Callback
from foreplan.runtime.run_settings import RunSettings, resolve_settings

Reward = Callable[[Tensor, Tensor, Tensor], Any] | str
"""Of observation, action and next observation; or its `module:name`."""


def settings_and_episodes(
    agent: str,
    data: LogFile | str | Path,
    reward: Reward | None,
    env: EnvName | None,
    pixels: bool,
    preset: str,
    seed: int,
    changes: Mapping[str, Any],
    use: str,
) -> tuple[RunSettings, list[Episode]]:
    file = data if isinstance(data, LogFile) else LogFile(data)
    label = None if reward is None else _labeller(reward)
    if env is None:
        logs = file.read()
        longest = max(len(episode.actions) for episode in logs.episodes)
        absent = EnvSettings(id=NO_SIMULATOR, max_steps=longest)
        spaces = logs.observation_space, logs.action_space
        settings = resolve_settings(agent, absent, preset, seed, changes, spaces)
    else:
        # A row of the logs is one decision, so no recipe may choose a repeat for them.
        chosen = EnvSettings(id=env_id(env), pixels=pixels, action_repeat=1)
        settings = resolve_settings(agent, chosen, preset, seed, changes)
        kind: ActionKind = "continuous" if settings.actions.kind == "box" else "discrete"
        logs = file.read(kind)
        if SORTED_BY_NAME in logs.notes:
            raise DataError(
                f"the columns of {file.path} have names that do not say which is which of the "
                "environment's numbers; list them in its order, with --observation and --action"
            )
    episodes = encode_logs(logs, settings.observations, settings.actions, label)
    digest = hashlib.sha256("".join(episode.digest() for episode in episodes).encode())
    source = (
        f"{use} logs of {sum(episode.decisions for episode in episodes):,} steps in "
        f"{len(episodes):,} episodes (digest {digest.hexdigest()[:12]})."
    )
    return settings.replace(origin=[source, *logs.notes]), episodes


def within_logged_actions(settings: RunSettings, episodes: list[Episode]) -> RunSettings:
    """A model knows nothing of actions that its logs never show."""
    if not isinstance(settings.actions, BoxActions):
        return settings
    taken, space = torch.cat([episode.actions for episode in episodes]).double(), settings.actions
    low, high = (end.numpy().clip(space.low, space.high).tolist() for end in taken.aminmax(dim=0))
    return settings.replace(actions=space.replace(low=low, high=high))


def _labeller(reward: Reward) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    function = find_function(reward) if isinstance(reward, str) else reward
    callback = Callback("reward", function, "observation", "action", "next_observation")
    callback.refuse_extras()
    return lambda before, action, after: callback((len(before),), before, action, after)
