"""An mbrl-lib ensemble: 0.2.0's file, 0.1.5's, or a `BasicEnsemble`."""

import re
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from foreplan.core.actions import BoxActions, describe_actions
from foreplan.core.errors import DataError
from foreplan.core.settings import section
from foreplan.core.streams import CPU
from foreplan.envs.make import CONTINUOUS_CARTPOLE, EnvSettings, make_env
from foreplan.importers import mbrl_tasks
from foreplan.importers.foreign_files import as_numbers, read_pickle
from foreplan.importers.imported import Imported
from foreplan.importers.mbrl_config import Config

_PROPAGATIONS = {"random_model": "ts1", "fixed_model": "ts-inf", "expectation": "expectation"}


def recognises(weights: dict[str, Tensor]) -> bool:
    return any(key.endswith("mean_and_logvar.weight") for key in weights)


def convert(
    weights: dict[str, Tensor], elites: Any, folder: Path, env: str | None, given: Mapping[str, Any]
) -> Imported:
    """`given` is the user's own changes, which may supply a function that we lack."""
    config, theirs = Config(folder), _as_one_stack(weights)
    task = EnvSettings(id=env or config.env())
    with closing(make_env(task)) as probe:
        size = task.describe(probe.observation_space).vector_size
        actions = describe_actions(probe.action_space)
    if not isinstance(actions, BoxActions):
        raise DataError(f"mbrl-lib's models take Box actions, and {task.id} has Discrete ones")

    depth = sum(bool(re.fullmatch(r"hidden_layers\.\d+\.0\.weight", key)) for key in theirs)
    layers = [*(f"hidden_layers.{index}.0" for index in range(depth)), "mean_and_logvar"]
    ours = {}
    for index, layer in enumerate(layers):
        ours[f"members.weights.{index}"] = theirs[f"{layer}.weight"]
        ours[f"members.biases.{index}"] = theirs[f"{layer}.bias"]
    if probabilistic := "min_logvar" in theirs:
        ours |= {f"{end}_log_variance": theirs[f"{end}_logvar"][0] for end in ("min", "max")}
    members, _, outputs = theirs["mean_and_logvar.weight"].shape
    if (outputs := outputs // (1 + probabilistic)) not in (size, size + 1):
        raise DataError(
            f"the model in {folder} predicts {outputs} numbers, and {task.id} has {size} in an "
            "observation; name the environment that it was trained on with --env"
        )
    if elites is None and (folder / "elite_models.pkl").exists():
        elites = read_pickle(folder / "elite_models.pkl")
    ours["chosen"] = (
        torch.arange(members) if elites is None else as_numbers(elites).long().sort()[0]
    )
    if not set(ours["chosen"].tolist()) <= set(range(members)):
        raise DataError(f"the elite models in {folder} are not among its {members} members")
    ours |= _input_scale(config, folder, ours["members.weights.0"].shape[1], actions)

    planner, notes = config.planner("mbrl-lib")
    method = config.of_model("propagation_method", "random_model")
    if method == "expectation":
        notes.append("`expectation` draws no noise here, where mbrl-lib's does.")
    if not config.exists:
        notes.append("With no config, the model is taken to have SiLU and to predict changes.")
    activation = config.of_model("activation_fn_cfg._target_", "ReLU" if config.exists else "SiLU")
    changes_all = config.get("algorithm.target_is_delta", True)
    changes = {
        **planner,
        "planner.particles": config.get("algorithm.num_particles", 20),
        "planner.propagation": _PROPAGATIONS.get(method, method),
        "env.max_steps": config.get("overrides.trial_length"),
        "agent.members": members,
        "agent.planning_members": len(ours["chosen"]),
        "agent.layers": [theirs[f"{layer}.weight"].shape[2] for layer in layers[:-1]],
        "agent.activation": str(activation).rpartition(".")[2].lower(),
        "agent.probabilistic": probabilistic,
        "agent.absolute_channels": (
            config.get("overrides.no_delta_list", []) if changes_all else list(range(size))
        ),
        **_functions(config, task, outputs == size, given),
    }
    if "agent.terminated" not in changes | dict(given):
        notes.append("No imagined episode ends; --set agent.terminated=module:function adds that.")
    return Imported("mbrl-lib PETS", "pets", task, changes, ours, notes)


def _as_one_stack(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    weights = {key.removeprefix("model."): value for key, value in weights.items()}
    count = sum(key.endswith(".mean_and_logvar.weight") for key in weights)
    if not (members := [section(weights, f"members.{index}") for index in range(count)]):
        return weights
    stack = {key: torch.cat([member[key] for member in members]) for key in members[0]}
    if any(
        key.endswith("_logvar") and (bounds != bounds[0]).any() for key, bounds in stack.items()
    ):
        raise DataError("these members each learned their own variance bounds, which ours share")
    return stack


def _input_scale(config: Config, folder: Path, size: int, actions: BoxActions) -> dict[str, Tensor]:
    """Theirs reads raw actions, and ours reads them within ±1."""
    mean, std = torch.zeros(size).double(), torch.ones(size).double()
    if config.get("algorithm.normalize", True):
        stats = read_pickle(folder / "env_stats.pickle")
        mean, std = (as_numbers(stats[key]).view(size) for key in ("mean", "std"))
    bounds = actions.bounds(CPU)
    mean[-actions.size :] = (mean[-actions.size :] - bounds.centre) / bounds.scale
    std[-actions.size :] /= bounds.scale
    return {"input_scale.mean": mean, "input_scale.std": std}


def _functions(
    config: Config, task: EnvSettings, needs_reward: bool, given: Mapping[str, Any]
) -> dict[str, Any]:
    """A config's names choose among our own functions, and are never imported."""
    name = config.get("overrides.env", "cartpole_continuous" * (task.id == CONTINUOUS_CARTPOLE))
    end, features = config.get("overrides.term_fn"), config.get("overrides.obs_process_fn")
    reward = name if name in mbrl_tasks.REWARDS else config.get("overrides.reward_fn", end or name)
    wanted: list[tuple[str, Any, Mapping[str, Any]]] = []
    if needs_reward:
        wanted.append(("agent.reward", reward, mbrl_tasks.REWARDS))
    if end or name in mbrl_tasks.ENDS:
        wanted.append(
            ("agent.terminated", name if name in mbrl_tasks.ENDS else end, mbrl_tasks.ENDS)
        )
    if features:
        wanted.append(("agent.preprocess", features, mbrl_tasks.FEATURES))
    for key, theirs, known in wanted:
        if theirs not in known and key not in given:
            raise DataError(
                f"this model relies on a function that foreplan lacks ({theirs or key}); "
                f"give yours with --set {key}=module:function"
            )
    return {key: known[theirs] for key, theirs, known in wanted if theirs in known}
