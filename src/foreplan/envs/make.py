"""One Gymnasium environment, wrapped as a run's settings say."""

import importlib
from collections.abc import Callable
from contextlib import closing
from typing import Any

import gymnasium as gym
from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from foreplan.core.errors import EnvError, ForeplanError, SettingsError
from foreplan.core.functions import find_function, name_here
from foreplan.core.observations import ObservationSpace, Rows, describe_observations
from foreplan.core.settings import Settings
from foreplan.envs import atari, car_racing, control_suite, doom
from foreplan.envs.game import Game
from foreplan.envs.wrappers import ActionRepeat, OwnGLContext, Pixels

STEPS_WHERE_UNLIMITED = 10_000
NO_SIMULATOR = "logs"
CONTINUOUS_CARTPOLE = "foreplan/ContinuousCartPole-v0"

gym.register(
    CONTINUOUS_CARTPOLE, "foreplan.envs.cartpole:ContinuousCartPole", max_episode_steps=200
)
gym.register("foreplan/Catch-v0", "foreplan.envs.catch:Catch", max_episode_steps=70)

EnvName = str | Callable[[], gym.Env[Any, Any]]
"""A Gymnasium id, `module:Id`, `module:function`, or a function that makes a new environment."""


class EnvSettings(Settings):
    id: str
    pixels: bool = False  # observe rendered frames instead of the environment's observation
    image_size: int = Field(default=64, ge=8, le=512)
    image_width: int | None = Field(default=None, ge=8, le=512)  # None: images are square
    image_rows: Rows = (0, 1)
    action_repeat: PositiveInt = 1
    max_steps: PositiveInt | None = None  # simulator steps; None: the environment's own limit
    camera: NonNegativeInt = 0  # control suite only
    shadows: bool = True  # control suite only: shadows and reflections
    draft: bool = False  # control suite only: coarse meshes and no multisampling
    grey: bool = False  # Atari only
    sticky_actions: float | None = Field(default=None, ge=0, le=1)  # Atari only; None: the id's own

    @field_validator("image_rows")
    @classmethod
    def _check_rows(cls, rows: Rows) -> Rows:
        if not 0 <= rows[0] < rows[1] <= 1:
            raise SettingsError(f"must be two rising shares from 0 to 1, not {list(rows)}")
        return rows

    def describe(self, observations: gym.Space[Any]) -> ObservationSpace:
        images = self.model_dump(include={"image_size", "image_width", "image_rows"})
        return describe_observations(observations, **images)

    def with_defaults(self, **defaults: Any) -> "EnvSettings":
        """Values for the settings that were not stated."""
        return EnvSettings(**{**defaults, **self.model_dump(exclude_unset=True)})


def env_id(env: EnvName) -> str:
    if isinstance(env, gym.Env) or not (isinstance(env, str) or callable(env)):
        raise EnvError(
            "episodes run side by side, so give an id or a function that makes a new environment, "
            f"such as `lambda: MyEnv()`, not a {type(env).__name__}"
        )
    return env if isinstance(env, str) else f"{name_here(env)}()"


def with_usual_repeat(settings: EnvSettings) -> EnvSettings:
    """An Atari game steps one frame at a time here, so its frame skip becomes the repeat."""
    in_atari = atari.title(settings.id) is not None
    return settings.with_defaults(action_repeat=atari.USUAL_REPEAT) if in_atari else settings


def with_published_repeat(settings: EnvSettings) -> EnvSettings:
    """The control suite's steps are too short to plan over one by one. These are PlaNet's."""
    if (domain := control_suite.domain(settings.id)) is None:
        return settings
    repeats = {"cartpole": 8, "reacher": 4, "cheetah": 4, "ball_in_cup": 4}
    return settings.with_defaults(action_repeat=repeats.get(domain, 2))


def most_decisions(settings: EnvSettings) -> int:
    """The length of an episode that only the time limit ends."""
    if settings.id == NO_SIMULATOR:
        limit = settings.max_steps or STEPS_WHERE_UNLIMITED
    elif settings.id.startswith(control_suite.PREFIX):
        limit = min(settings.max_steps or STEPS_WHERE_UNLIMITED, control_suite.EPISODE_STEPS)
    else:
        with closing(make_env(settings.replace(pixels=False))) as env:
            limit = _time_limit(env) or STEPS_WHERE_UNLIMITED
    return -(-limit // settings.action_repeat)


def make_env(settings: EnvSettings) -> gym.Env[Any, Any]:
    if settings.id == NO_SIMULATOR:
        raise EnvError(
            "this run was fitted to logs and has no simulator; name one with `--set env.id=ID`, "
            "or in Python with fp.load(path, env=...)"
        )
    in_suite = settings.id.startswith(control_suite.PREFIX)
    if in_suite:
        control_suite.register()
    renders_itself = settings.pixels and not in_suite
    options: dict[str, Any] = {"render_mode": "rgb_array"} if renders_itself else {}
    try:
        if (game := _game(settings)) is not None:
            return game
        if (factory := _factory(settings.id)) is None:
            env = gym.make(settings.id, settings.max_steps, disable_env_checker=True, **options)
        elif not isinstance(env := factory(), gym.Env):
            raise EnvError(f"the factory gave {type(env).__name__}, not a Gymnasium environment")
        elif settings.max_steps:
            env = _with_limit(env, settings.max_steps)
    except ForeplanError:
        raise
    except Exception as error:
        raise EnvError(f"cannot make environment {settings.id!r}: {error}") from error
    if _time_limit(env) is None:
        env = gym.wrappers.TimeLimit(env, STEPS_WHERE_UNLIMITED)
    env = ActionRepeat(env, settings.action_repeat)
    if not settings.pixels:
        return env
    if in_suite:
        camera = control_suite.Camera(
            env, settings.image_size, settings.camera, settings.shadows, settings.draft
        )
        return Pixels(env, settings.image_size, camera.render)
    if hasattr(env.unwrapped, "mujoco_renderer"):
        env = OwnGLContext(env)
    return Pixels(env, settings.image_size, env.render)


def _game(settings: EnvSettings) -> Game | None:
    """These give pixels already."""
    common = settings.id, settings.action_repeat, settings.max_steps
    if settings.id.startswith(doom.PREFIX):
        return doom.Doom(*common)
    if settings.id.startswith(car_racing.PREFIX):
        return car_racing.CarRacing(*common)
    if atari.title(settings.id):
        return atari.Atari(*common, settings.grey, settings.sticky_actions)
    return None


def _factory(name: str) -> Callable[..., Any] | None:
    """After its colon, a name is a registered id if there is one and no `()`, else a function."""
    module, _, last = name.removesuffix("()").partition(":")
    if not last.isidentifier():
        return None
    if not name.endswith("()"):
        imported = importlib.import_module(module)
        if not hasattr(imported, last) or any(spec.name == last for spec in gym.registry.values()):
            return None
    return find_function(f"{module}:{last}")


def _limits(env: gym.Env[Any, Any]) -> list[Any]:
    found = _limits(env.env) if isinstance(env, gym.Wrapper) else []
    return [env, *found] if isinstance(env, gym.wrappers.TimeLimit) else found


def _time_limit(env: gym.Env[Any, Any]) -> int | None:
    if isinstance(env, Game):
        return env.limit
    return min((limit._max_episode_steps for limit in _limits(env)), default=None)


def _with_limit(env: gym.Env[Any, Any], steps: int) -> gym.Env[Any, Any]:
    for limit in (limits := _limits(env)):
        limit._max_episode_steps = steps
    return env if limits else gym.wrappers.TimeLimit(env, steps)
