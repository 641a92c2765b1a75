"""One Gymnasium environment, wrapped as a run's settings say."""

from contextlib import closing
from typing import Any

import gymnasium as gym
from pydantic import Field, NonNegativeInt, PositiveInt

from foreplan.core.errors import EnvError, ForeplanError
from foreplan.core.settings import Settings
from foreplan.envs import control_suite
from foreplan.envs.wrappers import ActionRepeat, Pixels

STEPS_WHERE_UNLIMITED = 10_000
CONTINUOUS_CARTPOLE = "foreplan/ContinuousCartPole-v0"

gym.register(
    CONTINUOUS_CARTPOLE, "foreplan.envs.cartpole:ContinuousCartPole", max_episode_steps=200
)


class EnvSettings(Settings):
    id: str
    pixels: bool = False  # observe rendered frames instead of the environment's observation
    image_size: int = Field(default=64, ge=8, le=512)
    action_repeat: PositiveInt = 1
    max_steps: PositiveInt | None = None  # simulator steps; None: the environment's own limit
    camera: NonNegativeInt = 0  # control suite only
    shadows: bool = True  # control suite only: shadows and reflections
    draft: bool = False  # control suite only: coarse meshes and no multisampling

    def with_defaults(self, **defaults: Any) -> "EnvSettings":
        """Values for the settings that were not stated."""
        return EnvSettings(**{**defaults, **self.model_dump(exclude_unset=True)})


def most_decisions(settings: EnvSettings) -> int:
    """The length of an episode that only the time limit ends."""
    if settings.id.startswith(control_suite.PREFIX):
        limit = min(settings.max_steps or STEPS_WHERE_UNLIMITED, control_suite.EPISODE_STEPS)
    else:
        with closing(make_env(settings.replace(pixels=False))) as env:
            limit = (env.spec and env.spec.max_episode_steps) or STEPS_WHERE_UNLIMITED
    return -(-limit // settings.action_repeat)


def make_env(settings: EnvSettings) -> gym.Env[Any, Any]:
    in_suite = settings.id.startswith(control_suite.PREFIX)
    if in_suite:
        control_suite.register()
    renders_itself = settings.pixels and not in_suite
    options: dict[str, Any] = {"render_mode": "rgb_array"} if renders_itself else {}
    try:
        env = gym.make(settings.id, settings.max_steps, disable_env_checker=True, **options)
    except ForeplanError:
        raise
    except Exception as error:
        raise EnvError(f"cannot make environment {settings.id!r}: {error}") from error
    if env.spec is None or env.spec.max_episode_steps is None:
        env = gym.wrappers.TimeLimit(env, STEPS_WHERE_UNLIMITED)
    env = ActionRepeat(env, settings.action_repeat)
    if not settings.pixels:
        return env
    if in_suite:
        camera = control_suite.Camera(
            env, settings.image_size, settings.camera, settings.shadows, settings.draft
        )
        return Pixels(env, settings.image_size, camera.render)
    return Pixels(env, settings.image_size, env.render)
