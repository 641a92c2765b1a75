"""One finished episode."""

from dataclasses import dataclass, field

from torch import Tensor

from foreplan.core.observations import Observation


@dataclass(frozen=True)
class Episode:
    """T decisions: action t leads from observation t to observation t + 1, and earns reward t."""

    observations: Observation  # each [T + 1, ...]
    actions: Tensor  # [T, ...], as executed
    rewards: Tensor  # [T], float64, summed over repeats of the action
    terminated: bool  # the task ended; False where a time limit cut it
    simulator_steps: int
    seed: int
    notes: dict[str, Tensor] = field(default_factory=dict)  # the policy's own, each [T, ...]

    @property
    def decisions(self) -> int:
        return len(self.rewards)

    @property
    def total_reward(self) -> float:
        return float(self.rewards.sum())
