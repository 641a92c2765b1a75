"""Adam or Adafactor with gradient clipping, and its state as plain tensors."""

from collections.abc import Mapping
from typing import Literal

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
        clip_each: bool = False,
        betas: tuple[float, float] = (0.9, 0.999),
        kind: Literal["adam", "adafactor"] = "adam",
    ) -> None:
        """`paces` names the children of `module` to train, each with a factor on the rate.

        `clip` bounds the gradient's norm or, with `clip_each`, each of its numbers.
        """
        self._parameters = dict(module.named_parameters())
        groups = [
            {"params": list(module.get_submodule(name).parameters()), "pace": pace}
            for name, pace in (paces or {"": 1}).items()
        ]
        self._inner: torch.optim.Optimizer = (
            torch.optim.Adam(
                groups, betas=betas, eps=epsilon, weight_decay=weight_decay, fused=True
            )
            if kind == "adam"
            else torch.optim.Adafactor(groups, weight_decay=weight_decay)
        )
        self._trained = [
            weights for group in self._inner.param_groups for weights in group["params"]
        ]
        self._clip = clip
        self._clipper = nn.utils.clip_grad_value_ if clip_each else nn.utils.clip_grad_norm_
        self.steps = 0

    def step(self, loss: Tensor, learning_rate: float) -> None:
        """No gradient is computed for weights that this optimiser does not train."""
        for weights in self._trained:
            weights.grad = None
        loss.backward(inputs=self._trained)
        if self._clip is not None:
            self._clipper(self._trained, self._clip, foreach=True)
        for group in self._inner.param_groups:
            group["lr"] = learning_rate * group["pace"]
        self._inner.step()
        self.steps += 1

    def snapshot(self) -> dict[str, Tensor]:
        moments = {
            f"adam.{name}.{part}": value
            for name, parameter in self._parameters.items()
            for part, value in self._inner.state.get(parameter, {}).items()
        }
        return {**moments, "steps": torch.tensor(self.steps)}

    def restore(self, snapshot: dict[str, Tensor]) -> None:
        self.steps = int(snapshot["steps"])
        for key, value in section(snapshot, "adam").items():
            name, _, part = key.rpartition(".")
            parameter = self._parameters[name]
            # The fused step reads a moment in the memory layout of its parameter.
            like = parameter if value.shape == parameter.shape else value.to(parameter.device)
            self._inner.state[parameter][part] = torch.empty_like(like).copy_(value)
