"""A TD-MPC2 decision and update at 5M parameters and walker's sizes, beside torchrl's."""

import gymnasium as gym
import numpy as np
import torch
from side_by_side import Work, print_table
from tensordict import TensorDict
from torchrl.modules import TdMpc2Planner
from torchrl.objectives import TdMpc2Loss
from torchrl.trainers.algorithms.configs import modules

import foreplan as fp
from foreplan.agents.tdmpc2.agent import TDMPC2
from foreplan.agents.tdmpc2.config import TDMPC2Settings
from foreplan.compute.hardware import Compute, ComputeSettings
from foreplan.core.actions import describe_actions
from foreplan.core.episode import Episode
from foreplan.core.observations import describe_observations
from foreplan.core.streams import generator
from foreplan.data.store import EpisodeStore
from foreplan.planning.control import Controller

STATE_SIZE, ACTION_SIZE, LATENT, BATCH, HORIZON = 24, 6, 512, 256, 3
ACTIONS = gym.spaces.Box(-1, 1, (ACTION_SIZE,))
STATES = gym.spaces.Box(-np.inf, np.inf, (STATE_SIZE,))


def foreplan_work(precision: str, plain: bool = False) -> dict[str, Work]:
    observations, actions = describe_observations(STATES), describe_actions(ACTIONS)
    compute = Compute(ComputeSettings(precision=precision, compile="off" if plain else "auto"))
    if plain:  # so that its products can be counted
        compute.layerwise = lambda module, rows: module
    agent = TDMPC2(TDMPC2Settings(), observations, actions, compute, seed=0)
    policy = agent.policy(fp.planner_preset("tdmpc2", policy_candidates=24))
    controller, state = Controller(policy, observations.encode, actions), STATES.sample()
    store, learner = EpisodeStore(), agent.learner()
    states, moves = {"vector": torch.randn(501, STATE_SIZE)}, torch.rand(500, ACTION_SIZE)
    store.extend([Episode(states, moves, torch.rand(500), False, 1000, 0)] * 5)
    return {
        "decision": lambda: controller.act(state),
        "update": lambda: learner.update(store, generator(0)),
    }


def torchrl_work() -> dict[str, Work]:
    sizes = {"latent_dim": LATENT, "action_dim": ACTION_SIZE}
    world = modules._make_tdmpc2_world_model(observation_dim=STATE_SIZE, **sizes)
    values = modules._make_tdmpc2_q_ensemble(**sizes)
    prior = modules._make_tdmpc2_policy_prior(**sizes)
    planner, loss = TdMpc2Planner(world, prior, values), TdMpc2Loss(world, prior, values)
    step = {
        "observation": torch.randn(STATE_SIZE),
        "is_init": torch.zeros(1, dtype=torch.bool),
        "_tdmpc2_prev_mean": torch.zeros(HORIZON, ACTION_SIZE),
    }

    @torch.inference_mode()
    def decide() -> object:
        return planner(TensorDict(step, []))

    # Its batch is ready-made, while our time includes drawing one from the store.
    shape, no = (BATCH, HORIZON), torch.zeros(BATCH, HORIZON, 1, dtype=torch.bool)
    states, moves = torch.randn(2, *shape, STATE_SIZE), torch.rand(*shape, ACTION_SIZE)
    after = {
        "observation": states[1],
        "reward": torch.rand(*shape, 1),
        "terminated": no,
        "done": no,
    }
    batch = TensorDict({"observation": states[0], "action": moves, "next": after}, shape)
    groups = [[*world.parameters(), *values.parameters()], list(prior.parameters())]
    adams = [
        torch.optim.Adam([w for w in own if w.requires_grad], 3e-4, fused=True) for own in groups
    ]

    def descend(adam: torch.optim.Adam, total: torch.Tensor) -> None:
        adam.zero_grad()
        total.backward()
        torch.nn.utils.clip_grad_norm_(adam.param_groups[0]["params"], 20, foreach=True)
        adam.step()

    def update() -> None:
        total, notes = loss.model_loss(batch.copy())
        descend(adams[0], total)
        descend(adams[1], loss.actor_loss_from_latents(notes["actor_latents"])[0])
        values.soft_update_target(0.01)

    return {"decision": decide, "update": update}


if __name__ == "__main__":
    repeats, plain = {"decision": 11, "update": 11}, lambda: foreplan_work("fp32", plain=True)
    print_table(foreplan_work, torchrl_work(), "torchrl", repeats, plain)
