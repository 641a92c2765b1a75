"""Small real environments. Other processes reach them as `toy_envs:Name-v0`."""

import os
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete


class Line(gym.Env):
    """x′ = x + a. The reward is highest at x = 0."""

    def __init__(self, low=-1.0, high=1.0, start=None):
        self.action_space = Box(low, high, (1,))
        self.observation_space = Box(-np.inf, np.inf, (1,), np.float64)
        self.start = start

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode_seed, self.time = seed, 0
        self.x = np.array([self.np_random.uniform(-4, 4) if self.start is None else self.start])
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.time += 1
        self.x += action  # in place, as many environments do
        return self.observe(), -abs(self.x[0]), False, False, {}

    def observe(self):
        return self.x


class Restorable(Line):
    def snapshot(self):
        return self.x

    def restore(self, snapshot):
        self.x = snapshot


class PaysTheAction(Line):
    def step(self, action):
        observation, *_ = super().step(action)
        return observation, float(action[0]), False, False, {}


class ScrambledInfo(Line):
    def step(self, action):
        noise = np.random.default_rng().random()
        return *super().step(action)[:4], {"simulator_steps": noise, "reward": noise}


class Counter(Line):
    """Counts its steps, pays 1 for each, and ends after `length` of them."""

    def __init__(self, length=None):
        super().__init__()
        self.length = length

    def observe(self):
        return np.array([float(self.time)])

    def step(self, action):
        observation, *_ = super().step(action)
        return observation, 1.0, self.time == (self.length or 2 + self.episode_seed % 5), False, {}


class Faulty(Line):
    """Fails at step 3 of one episode, in the way and for the seed that TOY_FAULT names."""

    def step(self, action):
        step = list(super().step(action))
        fault, _, seed = os.environ.get("TOY_FAULT", "").partition(":")
        if self.time == 3 and seed == str(self.episode_seed):
            if fault == "raise":
                raise RuntimeError("the motor burned out")
            if fault == "die":
                os._exit(1)
            step[fault == "reward"] = np.nan if fault == "reward" else np.array([np.nan])
        return tuple(step)


class Gated(Line):
    """While the file that TOY_GATE names exists, stops in the episode whose seed it holds."""

    def reset(self, *, seed=None, options=None):
        gate = Path(os.environ.get("TOY_GATE", "none"))
        if gate.exists() and gate.read_text() == str(seed):
            gate.with_suffix(".pid").write_text(str(os.getpid()))
            while gate.exists():
                time.sleep(0.05)
        return super().reset(seed=seed)


class Cliff(gym.Env):
    """Pays 1 a step, until the wind or the agent pushes it off either end. Actions start at −1."""

    action_space = Discrete(3, start=-1)
    observation_space = Box(-5, 5, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = 0
        return np.array([self.x], np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.x += action + self.np_random.choice([-0.6, 0.6])
        return np.array([self.x], np.float32), 1.0, abs(self.x) > 1.9, False, {}


class SmoothCliff(Cliff):
    action_space = Box(-1, 1, ())


class Mixed(Line):
    """A nested Dict of an odd-sized image, numbers of very different scales, and a choice."""

    def __init__(self, flicker=False):
        super().__init__(low=2.0, high=3.0)
        self.flicker = flicker
        self.observation_space = Dict(
            camera=Box(0, 255, (10, 14, 3), np.uint8),
            sensors=Dict(far=Box(-np.inf, np.inf, (2,), np.float64), gear=Discrete(2, start=1)),
        )

    def observe(self):
        camera = np.zeros((10, 14, 3), np.uint8)
        camera[:, self.time % 14] = 255
        if self.flicker:
            camera[tuple(np.random.default_rng().integers((10, 14, 3)))] ^= 255
        return {"camera": camera, "sensors": {"far": np.array([1e6 * self.x[0], 7]), "gear": 2}}


class Blind(Mixed):
    def __init__(self):
        super().__init__()
        self.observation_space = self.observation_space["sensors"]

    def observe(self):
        return super().observe()["sensors"]


class Lopsided(Line):
    """A cartpole's shapes, with other bounds."""

    def __init__(self):
        super().__init__(low=-2.0, high=6.0)
        self.observation_space = Box(-np.inf, np.inf, (4,), np.float64)

    def observe(self):
        return np.repeat(self.x, 4)


class Spot(Line):
    """`Line`, seen only as a bright column of an image."""

    def __init__(self):
        super().__init__()
        self.observation_space = Box(0, 255, (16, 16, 1), np.uint8)

    def observe(self):
        column = 255 * np.exp(-np.square(np.linspace(-7, 7, 16) - self.x[0].clip(-7, 7)) / 4)
        return np.tile(column.astype(np.uint8)[:, None], (16, 1, 1))


class Wide(Line):
    """`Line` in float64 channels of very different scales, one constant, with lopsided bounds."""

    def __init__(self):
        super().__init__(low=-0.5, high=2.0)
        self.observation_space = Dict(
            fixed=Box(-np.inf, np.inf, (1,), np.float64),
            scaled=Box(-np.inf, np.inf, (2,), np.float64),
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x -= 2
        return self.observe(), {}

    def observe(self):
        return {"fixed": np.array([3e5]), "scaled": self.x * [1e-3, 1e3] + [0, 5e3]}


class Bandit(Line):
    """One step, which pays most for the action that matches the observation."""

    def step(self, action):
        reward = -abs(self.x[0] / 4 - action[0])
        return super().step(action)[0], reward, True, False, {}


class Seen(gym.Wrapper):
    """Any of these as a video game: x is a bright column, and three keys stand for the actions."""

    def __init__(self, name):
        super().__init__(gym.make(name, disable_env_checker=True))
        self.observation_space, self.action_space = Spot().observation_space, Discrete(3, start=-1)

    def reset(self, **options):
        self.env.reset(**options)
        return self.observe(), {}

    def step(self, action):
        if isinstance(space := self.env.action_space, Box):
            action = np.linspace(space.low, space.high, 3, dtype=space.dtype)[action + 1]
        _, *others = self.env.step(action)
        return self.observe(), *others

    def observe(self):
        return Spot.observe(SimpleNamespace(x=np.ravel(self.unwrapped.x) * 1.5))


def short_line():
    return gym.wrappers.TimeLimit(Line(), 12)


for name, kind, limit, options in [
    ("Wide", Wide, 12, {}),
    ("Bandit", Bandit, None, {}),
    ("Line", Line, 12, {}),
    ("Restorable", Restorable, 12, {}),
    ("FromZero", Line, 3, {"start": 0.0, "high": 3.0}),
    ("PaysTheAction", PaysTheAction, 12, {}),
    ("ScrambledInfo", ScrambledInfo, 12, {}),
    ("CountToThree", Counter, None, {"length": 3}),
    ("CountToOne", Counter, None, {"length": 1}),
    ("CountUnevenly", Counter, None, {}),
    ("CountOn", Counter, 1000, {"length": -1}),
    ("Faulty", Faulty, 12, {}),
    ("Gated", Gated, 12, {}),
    ("Cliff", Cliff, 30, {}),
    ("SmoothCliff", SmoothCliff, 30, {}),
    ("Blind", Blind, 8, {}),
    ("Lopsided", Lopsided, 12, {}),
    ("Spot", Spot, 12, {}),
    ("Mixed", Mixed, 8, {}),
    ("Flicker", Mixed, 8, {"flicker": True}),
]:
    gym.register(f"{name}-v0", f"toy_envs:{kind.__name__}", max_episode_steps=limit, kwargs=options)
    gym.register(f"Seen{name}-v0", partial(Seen, f"{name}-v0"))
