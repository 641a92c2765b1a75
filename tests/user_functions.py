"""What a user might give PETS, for `toy_envs:Line-v0`."""

import torch


def prefers_two(observation, action, next_observation):
    return -(next_observation[:, 0] - 2).abs()


def past_one(next_observation):
    return next_observation[:, 0] > 1


def with_square(observation):
    return torch.cat([observation, observation.square()], 1)


def one_number(observation, action, next_observation):
    return 1.0
