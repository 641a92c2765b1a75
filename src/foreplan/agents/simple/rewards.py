"""Rewards as both networks know them: a few whole units, either side of zero."""

import torch
from torch import Tensor, nn


class RewardUnits(nn.Module):
    """The unit is the median size of the first rewards seen. With `most` = 1, this is the sign."""

    unit: Tensor

    def __init__(self, most: int) -> None:
        super().__init__()
        self._most = most
        self.register_buffer("unit", torch.zeros(()))  # until a reward is seen

    def forward(self, rewards: Tensor) -> Tensor:
        sizes = rewards.abs()
        usual = torch.where(sizes > 0, sizes, torch.nan).nanmedian().nan_to_num()
        self.unit.copy_(torch.where(self.unit == 0, usual, self.unit))
        return rewards.sign() * (sizes / self.unit).round().nan_to_num(1).clamp(1, self._most)
