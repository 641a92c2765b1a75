"""PlaNet's decision and update at the paper's sizes, beside mbrl-lib's. Run with `make bench`."""

import argparse

import gymnasium as gym
import mbrl.models
import mbrl.types
import numpy as np
import torch
from side_by_side import Work, mbrl_agent, print_table

import foreplan as fp
from foreplan.agents.planet.agent import PlaNet
from foreplan.agents.planet.config import PlaNetSettings
from foreplan.compute.hardware import Compute, ComputeSettings
from foreplan.core.actions import describe_actions
from foreplan.core.episode import Episode
from foreplan.core.observations import describe_observations
from foreplan.core.streams import generator
from foreplan.data.store import EpisodeStore
from foreplan.planning.control import Controller

ACTIONS = gym.spaces.Box(-1, 1, (6,))
FRAMES = gym.spaces.Box(0, 255, (64, 64, 3), np.uint8)
BATCH = WINDOW = 50


def foreplan_work(precision: str) -> dict[str, Work]:
    observations, actions = describe_observations(FRAMES), describe_actions(ACTIONS)
    compute = Compute(ComputeSettings(precision=precision))
    agent = PlaNet(PlaNetSettings(), observations, actions, compute, seed=0)
    policy = agent.policy(fp.planner_preset("planet"))
    controller, frame = Controller(policy, observations.encode, actions), FRAMES.sample()
    frames = torch.randint(256, (251, *FRAMES.shape), dtype=torch.uint8)
    store, learner = EpisodeStore(), agent.learner()
    episode = Episode({"image": frames}, torch.rand(250, 6), torch.rand(250), False, 1000, 0)
    store.extend([episode] * 5)
    return {
        "decision": lambda: controller.act(frame),
        "update": lambda: learner.update(store, generator(0)),
    }


def mbrl_work() -> dict[str, Work]:
    """The sizes and the optimiser of mbrl-lib's own PlaNet configuration."""
    model = mbrl.models.PlaNetModel(
        obs_shape=(3, 64, 64),
        obs_encoding_size=1024,
        encoder_config=((3, 32, 4, 2), (32, 64, 4, 2), (64, 128, 4, 2), (128, 256, 4, 2)),
        decoder_config=(
            (1024, 1, 1),
            ((1024, 128, 5, 2), (128, 64, 5, 2), (64, 32, 6, 2), (32, 3, 6, 2)),
        ),
        latent_state_size=30,
        action_size=6,
        belief_size=200,
        hidden_size_fcs=200,
        device="cpu",
    )
    spaces = argparse.Namespace(observation_space=FRAMES, action_space=ACTIONS)
    model_env = mbrl.models.ModelEnv(
        spaces,
        model,
        lambda action, state: torch.zeros(len(state), 1, dtype=torch.bool),
        generator=torch.Generator(),
    )
    cem = {"num_iterations": 10, "population_size": 1000, "alpha": 0.0, "clipped_normal": True}
    agent = mbrl_agent(model_env, cem, horizon=12, particles=1, warm_start=False)
    frame = FRAMES.sample().transpose(2, 0, 1).astype(np.float32)

    def decide() -> object:
        model.reset_posterior()
        model.update_posterior(frame)
        return agent.act(frame)

    source = np.random.default_rng(0)
    frames = source.random((BATCH, WINDOW, 3, 64, 64), np.float32) * 255
    rewards, ends = source.random((BATCH, WINDOW), np.float32), np.zeros((BATCH, WINDOW), bool)
    actions = source.random((BATCH, WINDOW, 6), np.float32)
    # Its batch is ready-made, while our time includes drawing one from the store.
    batch = mbrl.types.TransitionBatch(frames, actions, frames[:, :1], rewards, ends, ends)
    adam = torch.optim.Adam(model.parameters(), 1e-3, eps=1e-4, weight_decay=1e-5)
    return {"decision": decide, "update": lambda: model.update(batch, adam)}


if __name__ == "__main__":
    print_table(foreplan_work, mbrl_work(), "mbrl-lib", {"decision": 9, "update": 3})
