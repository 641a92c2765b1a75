"""Learn a world model, plan in it, and show with evidence which planner setting to use."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from foreplan.core.errors import ForeplanError as ForeplanError
    from foreplan.core.protocols import Imagined as Imagined
    from foreplan.core.protocols import PlanningModel as PlanningModel
    from foreplan.core.protocols import WorldModel as WorldModel
    from foreplan.data.log_files import LogFile as LogFile
    from foreplan.jobs.comparing import compare as compare
    from foreplan.jobs.demo import demo as demo
    from foreplan.jobs.diagnosing import diagnose as diagnose
    from foreplan.jobs.elites import elites as elites
    from foreplan.jobs.fitting import fit as fit
    from foreplan.jobs.importing import adopt as adopt
    from foreplan.jobs.importing import import_run as import_run
    from foreplan.jobs.reports import write_report as write_report
    from foreplan.jobs.runs import dream as dream
    from foreplan.jobs.runs import train as train
    from foreplan.jobs.studies import plan_study as plan_study
    from foreplan.jobs.studies import run_study as run_study
    from foreplan.jobs.tuning import tune as tune
    from foreplan.planning.control import MPC as MPC
    from foreplan.planning.control import optimize as optimize
    from foreplan.planning.elites import EliteCount as EliteCount
    from foreplan.planning.elites import EliteRatio as EliteRatio
    from foreplan.planning.function_model import FunctionModel as FunctionModel
    from foreplan.planning.planners import CEM as CEM
    from foreplan.planning.planners import ICEM as ICEM
    from foreplan.planning.planners import MPPI as MPPI
    from foreplan.planning.planners import Planner as Planner
    from foreplan.planning.planners import PolicyAlone as PolicyAlone
    from foreplan.planning.planners import RandomShooting as RandomShooting
    from foreplan.planning.presets import planner_preset as planner_preset
    from foreplan.runtime.dream_env import DreamEnv as DreamEnv
    from foreplan.runtime.run import Run as Run
    from foreplan.runtime.run import load as load
    from foreplan.study.evaluation import evaluate as evaluate

# Each is imported on first use, so that the command line can answer without loading PyTorch.
_NAMES_BY_MODULE = {
    "core.errors": ["ForeplanError"],
    "core.protocols": ["Imagined", "PlanningModel", "WorldModel"],
    "data.log_files": ["LogFile"],
    "jobs.fitting": ["fit"],
    "jobs.comparing": ["compare"],
    "jobs.demo": ["demo"],
    "jobs.diagnosing": ["diagnose"],
    "jobs.elites": ["elites"],
    "jobs.importing": ["adopt", "import_run"],
    "jobs.reports": ["write_report"],
    "jobs.runs": ["dream", "train"],
    "jobs.studies": ["plan_study", "run_study"],
    "jobs.tuning": ["tune"],
    "planning.control": ["MPC", "optimize"],
    "planning.elites": ["EliteCount", "EliteRatio"],
    "planning.function_model": ["FunctionModel"],
    "planning.planners": ["CEM", "ICEM", "MPPI", "Planner", "PolicyAlone", "RandomShooting"],
    "planning.presets": ["planner_preset"],
    "runtime.dream_env": ["DreamEnv"],
    "runtime.run": ["Run", "load"],
    "study.evaluation": ["evaluate"],
}
_MODULES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'foreplan' has no attribute {name!r}")
    return getattr(importlib.import_module(f"foreplan.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
