"""The episodes that an agent learns from, and windows drawn from them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from foreplan.core.episode import Episode
from foreplan.core.observations import Observation


class Windows(NamedTuple):
    """Time first. No window spans a reset: an episode that is too short is padded with filler."""

    observations: Observation  # each [T + 1, B, ...]
    actions: Tensor  # [T, B, ...]
    rewards: Tensor  # [T, B]
    terminated: Tensor  # [T, B]
    valid: Tensor  # [T + 1, B], false for the observations of the padding

    def to(self, device: torch.device) -> "Windows":
        observations = {key: value.to(device) for key, value in self.observations.items()}
        return Windows(observations, *(part.to(device) for part in self[1:]))


class EpisodeStore:
    def __init__(self) -> None:
        self.episodes: list[Episode] = []
        self._lengths = np.empty(0, np.int64)

    def extend(self, episodes: Sequence[Episode]) -> None:
        self.episodes.extend(episodes)
        self._lengths = np.append(self._lengths, [e.decisions for e in episodes]).astype(np.int64)

    def sample(self, count: int, steps: int, source: torch.Generator, overhang: int = 0) -> Windows:
        """Draw windows of up to `steps` transitions, uniformly over where they can start.

        That rarely draws an episode's first and last steps. With `overhang`, a window may start
        that far outside its episode, and is then pushed back in.
        """
        last_starts = np.maximum(self._lengths - steps, 0)
        choices = last_starts + 1 + 2 * overhang
        reach = choices.cumsum()
        drawn = torch.randint(int(reach[-1]), (count,), generator=source, device=source.device)
        places = drawn.cpu().numpy()
        picks = reach.searchsorted(places, side="right")
        starts = (places - (reach - choices)[picks] - overhang).clip(0, last_starts[picks])
        lengths = self._lengths[picks]
        episodes = [self.episodes[pick] for pick in picks]

        times = starts + np.arange(min(steps, lengths.max()) + 1)[:, None]
        frames, moves = np.minimum(times, lengths), np.minimum(times[:-1], lengths - 1)
        ends = (times[1:] == lengths) & [episode.terminated for episode in episodes]
        return Windows(
            {
                key: _gather([episode.observations[key] for episode in episodes], frames)
                for key in episodes[0].observations
            },
            _gather([episode.actions for episode in episodes], moves),
            _gather([episode.rewards for episode in episodes], moves).float(),
            torch.from_numpy(ends),
            torch.from_numpy(times <= lengths),
        )


def _gather(sequences: Sequence[Tensor], times: np.ndarray) -> Tensor:
    """sequences[b][times[t, b]], as [t, b, ...]."""
    rows = [sequence.numpy()[at] for sequence, at in zip(sequences, times.T, strict=True)]
    return torch.from_numpy(np.stack(rows, 1))
