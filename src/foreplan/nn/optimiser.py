"""Adam with gradient clipping, and its state as plain tensors."""

import torch
from torch import Tensor, nn


class Optimiser:
    def __init__(
        self, module: nn.Module, learning_rate: float, epsilon: float, clip: float
    ) -> None:
        self._parameters = dict(module.named_parameters())
        self._adam = torch.optim.Adam(module.parameters(), learning_rate, eps=epsilon, fused=True)
        self._clip = clip

    def step(self, loss: Tensor) -> None:
        self._adam.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self._parameters.values(), self._clip, foreach=True)
        self._adam.step()

    def snapshot(self) -> dict[str, Tensor]:
        return {
            f"{name}.{part}": value
            for name, parameter in self._parameters.items()
            for part, value in self._adam.state.get(parameter, {}).items()
        }

    def restore(self, snapshot: dict[str, Tensor]) -> None:
        for key, value in snapshot.items():
            name, _, part = key.rpartition(".")
            parameter = self._parameters[name]
            # The fused step needs each moment laid out as its parameter is.
            moment = torch.empty_like(parameter) if value.ndim else parameter.new_empty(())
            self._adam.state[parameter][part] = moment.copy_(value)
