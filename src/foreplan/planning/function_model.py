"""A world model made of a user's own functions."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from foreplan.core.errors import ModelError
from foreplan.core.observations import Observation
from foreplan.core.protocols import Imagined, PlanningModel, State
from foreplan.planning.callbacks import checked

Function = Callable[..., Any]


class _Callback:
    """One function, given copies of its arguments and the extras that it names."""

    def __init__(self, name: str, function: Function, *arguments: str) -> None:
        if not callable(function):
            raise ModelError(f"{name} must be a function, not {type(function).__name__}")
        self.name, self.function = name, function
        try:
            signature = inspect.signature(getattr(function, "forward", function))
        except ValueError:  # built-ins such as torch.add
            self.extras = []
            return
        self.extras = [extra for extra in ("step", "noise") if extra in signature.parameters]
        try:
            signature.bind(*arguments, **dict.fromkeys(self.extras))
        except TypeError as error:
            raise ModelError(f"{name} must take ({', '.join(arguments)}): {error}") from None

    def __call__(self, shape: tuple[int, ...], *arguments: Tensor, **extras: Tensor) -> Tensor:
        # Copies, because `state += action` is a natural thing to write.
        named = {extra: extras[extra].clone() for extra in self.extras}
        value = self.function(*(argument.clone() for argument in arguments), **named)
        return checked(self.name, value, shape, arguments[0]).float()


class FunctionModel:
    """A world model whose state is the observation, as a flat vector.

    Tensors are batch first: state [N, S], action [N, A] (or [N] integers if Discrete), reward [N].

    - `dynamics(state, action)` gives the next state.
    - `reward(state, action, next_state)` gives the reward of that step.
    - `terminated(next_state)` is true where the episode ends.
    - `terminal_value(state)` is added at the horizon, where the episode has not ended.
    - `prior(state)` gives a promising action, for the planner's `policy_candidates`.

    A function with a parameter named `step` also gets the decisions since the reset, [N]. One with
    a parameter named `noise` gets seeded standard normal draws, [N, noise_size].
    """

    def __init__(
        self,
        dynamics: Function,
        reward: Function,
        terminated: Function | None = None,
        *,
        terminal_value: Function | None = None,
        prior: Function | None = None,
        noise_size: int = 0,
    ) -> None:
        def optional(name: str, function: Function | None, argument: str) -> _Callback | None:
            return None if function is None else _Callback(name, function, argument)

        self.noise_size = noise_size
        self._dynamics = _Callback("dynamics", dynamics, "state", "action")
        self._reward = _Callback("reward", reward, "state", "action", "next_state")
        self._terminated = optional("terminated", terminated, "next_state")
        self._terminal_value = optional("terminal_value", terminal_value, "state")
        self._prior = optional("prior", prior, "state")

    def initial(self, batch: int) -> State:
        return torch.empty(batch, 0), torch.full((batch,), -1)

    def observe(
        self, state: State, action: Tensor | None, observation: Observation, noise: Tensor
    ) -> State:
        return observation["vector"], state[1] + 1

    def imagine(self, state: State, action: Tensor, noise: Tensor) -> Imagined:
        now, step = state
        rows = (len(now),)
        after = self._dynamics(now.shape, now, action, step=step, noise=noise)
        reward = self._reward(rows, now, action, after, step=step, noise=noise)
        continuation = None
        if self._terminated is not None:
            continuation = 1 - self._terminated(rows, after, step=step, noise=noise).clamp(0, 1)
        return Imagined((after, step + 1), reward, continuation)

    def for_planning(self, action_shape: tuple[int, ...]) -> PlanningModel:
        """`action_shape` is (size,) for Box actions, and () for Discrete ones."""

        def on_state(callback: _Callback | None, shape: tuple[int, ...]) -> Function | None:
            if callback is None:
                return None
            return lambda state, noise: callback(
                (len(noise), *shape), state[0], step=state[1], noise=noise
            )

        return PlanningModel(
            self,
            terminal_value=on_state(self._terminal_value, ()),
            prior=on_state(self._prior, action_shape),
        )
