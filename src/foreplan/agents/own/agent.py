"""A user's own model behind the agent protocol, so that every command works on it."""

import copy
from typing import Any, ClassVar, NoReturn

from torch import nn

from foreplan.compute.hardware import Compute, ComputeSettings
from foreplan.core.actions import ActionSpace
from foreplan.core.errors import SettingsError
from foreplan.core.functions import FunctionName, find_function
from foreplan.core.observations import ObservationSpace
from foreplan.core.protocols import PlanningModel, Policy, WorldModel
from foreplan.core.settings import Settings
from foreplan.core.streams import seeded_initialisation
from foreplan.envs.make import EnvSettings
from foreplan.planning.control import as_planning_model
from foreplan.planning.function_model import FunctionModel
from foreplan.planning.planners import CEM, Planner
from foreplan.planning.policy import PlanningPolicy
from foreplan.planning.proposals import proposal_for
from foreplan.runtime.agent import Recipe

_NOT_TRAINED = "your own model needs no training; use `foreplan adopt`"


class OwnSettings(Settings):
    model: FunctionName | None = None  # takes no arguments, and gives a world model


class OwnModel:
    settings_type: ClassVar[type[Settings]] = OwnSettings

    def __init__(
        self,
        settings: OwnSettings,
        observations: ObservationSpace,
        actions: ActionSpace,
        compute: Compute,
        seed: int,
    ) -> None:
        if settings.model is None:
            raise SettingsError(_NOT_TRAINED)
        self._actions, self._compute = actions, compute
        with seeded_initialisation(seed):
            # A copy, since loading the run's weights must not change the user's module.
            self._model: Any = copy.deepcopy(find_function(settings.model)())
        if isinstance(self._model, FunctionModel) and observations.image_channels:
            raise SettingsError("a FunctionModel's state is a vector, and this task has images")
        self.world: WorldModel = as_planning_model(self._model, actions).world
        found = self.world.modules() if isinstance(self.world, FunctionModel) else [self.world]
        modules = [module for module in found if isinstance(module, nn.Module)]
        self.network = nn.ModuleList(modules).to(compute.device).eval()

    @staticmethod
    def recipe(preset: str, env: EnvSettings) -> Recipe:
        planner = CEM(horizon=20, population=128, iterations=3, noise_colour=1, warm_start=True)
        # A user's model may hold physical states, which bf16 would round, and tensors on the CPU.
        return Recipe(env, OwnSettings(), planner, ComputeSettings(device="cpu", precision="fp32"))

    def planning_model(self, planner: Planner) -> PlanningModel:
        return as_planning_model(self._model, self._actions, self._compute, planner)

    def policy(self, planner: Planner) -> Policy:
        proposal = proposal_for(self._actions, self._compute.device)
        return PlanningPolicy(self.planning_model(planner), proposal, planner)

    def learner(self) -> NoReturn:
        raise SettingsError(_NOT_TRAINED)
