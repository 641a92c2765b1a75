"""The task and the planner in the Hydra config that mbrl-lib saves beside a model."""

import re
from pathlib import Path
from typing import Any

import yaml

from foreplan.core.errors import DataError
from foreplan.envs import control_suite
from foreplan.envs.make import CONTINUOUS_CARTPOLE

_LARGEST_CONFIG = 1_000_000
_MOST_REFERENCES = 20


class Config:
    """Where a folder has no config, every key has its default."""

    def __init__(self, folder: Path) -> None:
        self.path, self._tree = folder / ".hydra" / "config.yaml", {}
        self.exists = self.path.is_file()
        if not self.exists:
            return
        if self.path.stat().st_size > _LARGEST_CONFIG:
            raise DataError(f"{self.path} is over the limit of 1 MB for a config")
        try:
            self._tree = yaml.safe_load(self.path.read_bytes())
        except (OSError, yaml.YAMLError, RecursionError) as error:
            raise DataError(f"{self.path} is not plain YAML: {error}") from None
        if not (self.get("algorithm.name") and self.get("overrides.env")):
            raise DataError(
                f"{self.path} is cut short or not mbrl-lib's: it names no algorithm and task"
            )

    def get(self, key: str, default: Any = None) -> Any:
        """The value at a dotted key, following `${other.key}`."""
        for _ in range(_MOST_REFERENCES):
            value: Any = self._tree
            for part in key.split("."):
                value = value.get(part) if isinstance(value, dict) else None
            if not (reference := isinstance(value, str) and re.fullmatch(r"\$\{(.+)\}", value)):
                return default if value in (None, "???") else value
            key = reference[1]
        raise DataError(f"{self.path} has a circle of references through {key}")

    def of_model(self, key: str, default: Any = None) -> Any:
        """Version 0.1.5 nests these one level deeper."""
        return self.get(f"dynamics_model.{key}", self.get(f"dynamics_model.model.{key}", default))

    def env(self) -> str:
        name = str(self.get("overrides.env", ""))
        library, _, task = name.partition("___")
        if domain := self.get("overrides.env_cfg.domain_name"):
            library, task = "dmcontrol", f"{domain}--{self.get('overrides.env_cfg.task_name')}"
        if library == "dmcontrol" and ":" not in task:
            return f"{control_suite.PREFIX}{task.replace('--', '-')}-v0"
        if library == "gym" and ":" not in task:  # a colon would import a module
            return task
        if name == "cartpole_continuous":
            return CONTINUOUS_CARTPOLE
        cause = f"the task {name!r} is not one that Gymnasium has" if name else "it is missing"
        raise DataError(f"{self.path}: {cause}; name the environment with --env")

    def planner(self, preset: str) -> tuple[dict[str, Any], list[str]]:
        """Changes on top of `preset`, and notes. The elite rule stays mbrl-lib's ratio."""
        if not self.exists:
            return {"planner.preset": preset}, [
                f"With no config, the planner is the {preset} preset."
            ]

        def option(key: str, default: Any = None) -> Any:
            return self.get(f"action_optimizer.{key}", default)

        kind, notes = str(option("_target_")).rpartition(".")[2], []
        settings = {
            "preset": preset,
            "horizon": self.get("algorithm.agent.planning_horizon"),
            "population": option("population_size"),
            "iterations": option("num_iterations"),
            "warm_start": self.get("algorithm.agent.keep_last_solution", True),
            "elites": f"ratio:{option('elite_ratio')}",
            "smoothing": option("alpha"),
            "execute": "mean" if option("return_mean_elites") else "best",
        }
        if kind == "CEMOptimizer" and option("clipped_normal"):
            settings |= {"sampling": "clipped", "initial_std": 1, "smooth_in": "std"}
        elif kind == "CEMOptimizer":
            settings |= {"sampling": "truncated", "initial_std": 0.5, "smooth_in": "variance"}
        elif kind == "ICEMOptimizer":
            settings |= {
                "algorithm": "icem",
                "sampling": "clipped",
                "initial_std": 0.5,
                "estimator": "biased",
                "population_decay": option("population_decay_factor"),
                "keep_elites": option("keep_elite_frac"),
                "noise_colour": option("colored_noise_exponent"),
            }
            notes.append("iCEM keeps its best elites here, where mbrl-lib keeps random ones.")
        elif kind == "MPPIOptimizer":
            settings |= {
                "algorithm": "mppi",
                "elites": "ratio:1",
                "sampling": "clipped",
                "initial_std": 1,
                "estimator": "fixed",
                "smoothing": 0,
                "execute": "mean",
                "warm_tail": "repeat",
                "temperature": 1 / float(option("gamma")),
            }
            notes.append("MPPI has no filter over time here; planner.noise_colour does that job.")
        else:
            raise DataError(f"{self.path} names no planner that foreplan knows, but {kind!r}")
        if missing := [key for key, value in settings.items() if value is None]:
            raise DataError(f"{self.path} is incomplete: it lacks the planner's {missing[0]}")
        return {f"planner.{key}": value for key, value in settings.items()}, notes
