"""Adam with gradient clipping, and its state as plain tensors."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from foreplan.core.settings import section


class Optimiser:
    def __init__(
        self,
        module: nn.Module,
        epsilon: float,
        clip: float | None,
        weight_decay: float = 0,
        paces: Mapping[str, float] | None = None,
    ) -> None:
        """`paces` names the children of `module` to train, each with a factor on the rate."""
        self._parameters = dict(module.named_parameters())
        groups = [
            {"params": list(module.get_submodule(name).parameters()), "pace": pace}
            for name, pace in (paces or {"": 1}).items()
        ]
        self._adam = torch.optim.Adam(groups, eps=epsilon, weight_decay=weight_decay, fused=True)
        self._trained = [
            weights for group in self._adam.param_groups for weights in group["params"]
        ]
        self._clip = clip
        self.steps = 0

    def step(self, loss: Tensor, learning_rate: float) -> None:
        """No gradient is computed for weights that this optimiser does not train."""
        for weights in self._trained:
            weights.grad = None
        loss.backward(inputs=self._trained)
        if self._clip is not None:
            nn.utils.clip_grad_norm_(self._trained, self._clip, foreach=True)
        for group in self._adam.param_groups:
            group["lr"] = learning_rate * group["pace"]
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
