"""What a user might give PETS, for `toy_envs:Line-v0`."""

import torch

import foreplan as fp


def prefers_two(observation, action, next_observation):
    return -(next_observation[:, 0] - 2).abs()


def past_one(next_observation):
    return next_observation[:, 0] > 1


def with_square(observation):
    return torch.cat([observation, observation.square()], 1)


def one_number(observation, action, next_observation):
    return 1.0


def _distance(state, action, after):
    return -after[:, 0].abs()


def true_line():
    return fp.FunctionModel(torch.add, _distance)


def line_with_a_false_reward():
    """Believes in 10 more for each step past x = 2."""
    return fp.FunctionModel(torch.add, lambda *step: _distance(*step) + 10 * (step[2][:, 0] > 2))


class Step(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(
            torch.nn.Linear(2, 300),
            torch.nn.ReLU(),
            torch.nn.Linear(300, 300),
            torch.nn.LayerNorm(300),
            torch.nn.Linear(300, 1, bias=False),
        )

    def forward(self, state, action):
        return state + action + 0.01 * self.net(torch.cat([state, action], 1))


STEP = Step()


def neural_line():
    return fp.FunctionModel(STEP, _distance)


def line_with_a_schedule():
    """Its targets reach four steps past the end of an episode."""
    targets = torch.zeros(16)
    return fp.FunctionModel(
        torch.add, lambda x, a, after, step: -(after[:, 0] - targets[step]).abs()
    )
