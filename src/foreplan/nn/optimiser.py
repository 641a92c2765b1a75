"""Adam with gradient clipping, and its state as plain tensors."""

import torch
from torch import Tensor, nn

from foreplan.core.settings import section


class Optimiser:
    def __init__(self, module: nn.Module, epsilon: float, clip: float) -> None:
        self._parameters = dict(module.named_parameters())
        self._adam = torch.optim.Adam(module.parameters(), eps=epsilon, fused=True)
        self._clip = clip
        self.steps = 0

    def step(self, loss: Tensor, learning_rate: float) -> None:
        self._adam.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self._parameters.values(), self._clip, foreach=True)
        self._adam.param_groups[0]["lr"] = learning_rate
        self._adam.step()
        self.steps += 1

    def snapshot(self) -> dict[str, Tensor]:
        moments = {
            f"adam.{name}.{part}": value
            for name, parameter in self._parameters.items()
            for part, value in self._adam.state.get(parameter, {}).items()
        }
        return {**moments, "steps": torch.tensor(self.steps)}

    def restore(self, snapshot: dict[str, Tensor]) -> None:
        self.steps = int(snapshot["steps"])
        for key, value in section(snapshot, "adam").items():
            name, _, part = key.rpartition(".")
            parameter = self._parameters[name]
            self._adam.state[parameter][part] = value.to(parameter.device, copy=True)
