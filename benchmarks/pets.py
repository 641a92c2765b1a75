"""A PETS decision at the sizes of mbrl-lib's cartpole recipe, beside its own."""

import argparse

import gymnasium as gym
import mbrl.env.reward_fns
import mbrl.env.termination_fns
import mbrl.models
import numpy as np
import torch
from side_by_side import Work, mbrl_agent, print_table

import foreplan as fp
from foreplan.agents.pets.agent import PETS
from foreplan.agents.pets.config import PETSSettings
from foreplan.compute.hardware import Compute, ComputeSettings
from foreplan.core.actions import describe_actions
from foreplan.core.observations import describe_observations
from foreplan.planning.control import Controller

ACTIONS, STATES = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Box(-np.inf, np.inf, (4,))
STATE = np.full(4, 0.01, np.float32)


def foreplan_work(precision: str) -> dict[str, Work]:
    observations, actions = describe_observations(STATES), describe_actions(ACTIONS)
    functions = {
        "reward": "foreplan.importers.mbrl_tasks:cartpole_reward",
        "terminated": "foreplan.importers.mbrl_tasks:cartpole_fell",
    }
    settings = PETSSettings(members=7, planning_members=5, **functions)
    agent = PETS(settings, observations, actions, Compute(ComputeSettings(precision=precision)), 0)
    policy = agent.policy(fp.planner_preset("mbrl-lib", particles=20, propagation="ts1"))
    controller = Controller(policy, observations.encode, actions)
    return {"decision": lambda: controller.act(STATE)}


def mbrl_work() -> dict[str, Work]:
    ensemble = mbrl.models.GaussianMLP(
        5,
        4,
        "cpu",
        num_layers=4,
        ensemble_size=7,
        hid_size=200,
        propagation_method="random_model",
        activation_fn_cfg={"_target_": "torch.nn.SiLU"},
    )
    model = mbrl.models.OneDTransitionRewardModel(
        ensemble, normalize=True, learned_rewards=False, num_elites=5
    )
    model.set_elite(list(range(5)))
    model_env = mbrl.models.ModelEnv(
        argparse.Namespace(observation_space=STATES, action_space=ACTIONS),
        model,
        mbrl.env.termination_fns.cartpole,
        mbrl.env.reward_fns.cartpole,
        generator=torch.Generator(),
    )
    cem = {"num_iterations": 5, "population_size": 350, "alpha": 0.1}
    agent = mbrl_agent(model_env, cem, horizon=15, particles=20, warm_start=True)
    return {"decision": lambda: agent.act(STATE)}


if __name__ == "__main__":
    print_table(foreplan_work, mbrl_work(), "mbrl-lib", {"decision": 7})
