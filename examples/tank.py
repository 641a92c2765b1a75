"""The plant of the examples: a water tank, whose pump should hold the level at 1 m."""

import gymnasium as gym
import numpy as np
import torch

import foreplan as fp

SECONDS, OUTFLOW, TARGET = 0.5, 0.3, 1.0


class Tank(gym.Env):
    observation_space = gym.spaces.Box(0, np.inf, (1,), np.float64)  # the level
    action_space = gym.spaces.Box(0, 0.8, (1,))  # the pump's flow

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level = self.np_random.uniform(0.1, 2.5, 1)
        return self.level, {}

    def step(self, action):
        self.level = np.maximum(self.level + SECONDS * (action - OUTFLOW * self.level**0.5), 0)
        return self.level, -abs(self.level[0] - TARGET), False, False, {}

    # With these two, `diagnose` can plan in the true plant.
    def snapshot(self):
        return self.level

    def restore(self, snapshot):
        self.level = snapshot


def make_env():
    return gym.wrappers.TimeLimit(Tank(), 30)


def reward(level, flow, next_level):
    return -(next_level[:, 0] - TARGET).abs()


def make_model():
    """An engineer's model, which forgets the outflow."""
    return fp.FunctionModel(lambda level, flow: torch.relu(level + SECONDS * flow), reward)
