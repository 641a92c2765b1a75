"""One Gymnasium environment, wrapped as a run's settings say."""

from typing import Any

import gymnasium as gym
from pydantic import Field, NonNegativeInt, PositiveInt

from foreplan.core.errors import EnvError, ForeplanError
from foreplan.core.settings import Settings
from foreplan.envs import control_suite
from foreplan.envs.wrappers import ActionRepeat, Pixels

STEPS_WHERE_UNLIMITED = 10_000


class EnvSettings(Settings):
    id: str
    pixels: bool = False  # observe rendered frames instead of the environment's observation
    image_size: int = Field(default=64, ge=8, le=512)
    action_repeat: PositiveInt = 1
    max_steps: PositiveInt | None = None  # simulator steps; None: the environment's own limit
    camera: NonNegativeInt = 0  # control suite only
    shadows: bool = True  # control suite only: shadows and reflections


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
        camera = control_suite.Camera(env, settings.image_size, settings.camera, settings.shadows)
        return Pixels(env, settings.image_size, camera.render)
    return Pixels(env, settings.image_size, env.render)
