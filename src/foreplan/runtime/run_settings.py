"""Everything that defines a run, resolved from a preset and the user's changes."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any, Literal

from pydantic import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    SerializeAsAny,
    ValidationInfo,
    field_validator,
)

from foreplan.compute.hardware import ComputeSettings
from foreplan.core.actions import ActionSpace, describe_actions
from foreplan.core.errors import SettingsError
from foreplan.core.observations import ObservationSpace, describe_observations
from foreplan.core.settings import Settings, section, unknown
from foreplan.envs.make import EnvSettings, make_env
from foreplan.planning.presets import PLANNER_KEYS, AnyPlanner, revise
from foreplan.runtime.agent import agent_class

PRESETS = ("fast", "paper", "tiny")
_FIXED_KEYS = {"env.id"}


class TrainSettings(Settings):
    """None of these changes what is learned."""

    evaluate_every: NonNegativeInt = 20  # rounds; 0: never
    evaluation_episodes: PositiveInt = 5
    checkpoint_seconds: NonNegativeFloat = 10.0


class RunSettings(Settings):
    agent_name: str
    preset: Literal["fast", "paper", "tiny"]
    seed: int
    env: EnvSettings
    agent: SerializeAsAny[Settings]
    planner: AnyPlanner
    train: TrainSettings
    compute: ComputeSettings
    observations: ObservationSpace
    actions: ActionSpace
    origin: tuple[str, ...] = ()  # sentences on where weights came from, if not from training

    @field_validator("agent", mode="before")
    @classmethod
    def _as_the_agents_own(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, Mapping) and "agent_name" in info.data:
            return agent_class(info.data["agent_name"]).settings_type(**value)
        return value

    def names_of_code(self) -> list[str]:
        """Each `module:name` that the run imports from the user's Python path."""
        values = self.env.id, *self.agent.flat().values()
        return [value for value in values if isinstance(value, str) and ":" in value]

    def revise(self, changes: Mapping[str, Any]) -> "RunSettings":
        """Apply changes by dotted key, such as {"planner.population": 200}."""
        names = "env", "agent", "planner", "train", "compute"
        return self.replace(**_revised({name: getattr(self, name) for name in names}, changes))


def resolve_settings(
    agent: str, env: EnvSettings, preset: str, seed: int, changes: Mapping[str, Any]
) -> RunSettings:
    """Makes the environment once, to read its spaces and to see that it starts."""
    if preset not in PRESETS:
        raise unknown("preset", preset, PRESETS)
    asked = {f"env.{key}": value for key, value in section(changes, "env").items()}
    stated = env.model_fields_set | section(asked, "env").keys()
    env = EnvSettings(**_revised({"env": env}, asked)["env"].model_dump(include=stated))
    recipe = agent_class(agent).recipe(preset, env)
    defaults = {**recipe._asdict(), "train": TrainSettings()}
    sections = _revised(defaults, changes)
    with closing(make_env(sections["env"])) as probe:
        observations = describe_observations(probe.observation_space, sections["env"].image_size)
        actions = describe_actions(probe.action_space)
        if sections["env"].pixels:
            probe.reset(seed=0)
    return RunSettings(
        agent_name=agent,
        preset=preset,
        seed=seed,
        observations=observations,
        actions=actions,
        **sections,
    )


def _revised(sections: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    known = {
        f"{name}.{key}"
        for name, settings in sections.items()
        for key in (PLANNER_KEYS if name == "planner" else type(settings).model_fields)
    } - _FIXED_KEYS
    for key in changes.keys() - known:
        raise unknown("setting", key, known)
    revised = {}
    for name, settings in sections.items():
        own = section(changes, name)
        try:
            revised[name] = revise(settings, own) if name == "planner" else settings.replace(**own)
        except SettingsError as error:
            raise SettingsError(f"in {name}: {error}") from None
    return revised
