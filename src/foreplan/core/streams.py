"""Random streams derived from names. Global generators are never read or changed.

A stream depends only on its key, such as (seed, episode, decision, purpose). So arms of a study
are paired, a resumed run continues exactly, and no generator state is ever stored.
"""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

CPU = torch.device("cpu")


def derive_seed(*key: int | str) -> int:
    """A 63-bit seed that depends on the key alone."""
    digest = hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def generator(*key: int | str, device: torch.device = CPU) -> torch.Generator:
    return torch.Generator(device).manual_seed(derive_seed(*key))


def episode_seed(seed: int, use: str, episode: int) -> int:
    """The seed of one episode, in 31 bits so that every environment and spreadsheet takes it."""
    return derive_seed(seed, use, episode) >> 32


@contextmanager
def seeded_initialisation(seed: int) -> Iterator[None]:
    """PyTorch's layers take no generator, so lend them the global one and then put it back."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, "initialisation"))
        yield


class Stream:
    """One generator per episode, so that an episode's draws do not depend on its batch."""

    def __init__(self, generators: Sequence[torch.Generator]) -> None:
        self._generators = generators
        self.episodes = len(generators)

    def normal(self, *shape: int) -> Tensor:
        """[episodes, *shape], standard normal."""
        values = self._empty(shape)
        for row, source in zip(values, self._generators, strict=True):
            row.normal_(generator=source)
        return values

    def uniform(self, *shape: int) -> Tensor:
        """[episodes, *shape], in [0, 1)."""
        values = self._empty(shape)
        for row, source in zip(values, self._generators, strict=True):
            row.uniform_(generator=source)
        return values

    def _empty(self, shape: tuple[int, ...]) -> Tensor:
        size = (self.episodes, *shape)
        return torch.empty(size, dtype=torch.float32, device=self._generators[0].device)


@dataclass(frozen=True)
class Draws:
    """The randomness of one decision in a batch of episodes."""

    seeds: Sequence[int]
    decision: int = 0
    device: torch.device = CPU

    def stream(self, purpose: str) -> Stream:
        """Streams of different purposes are independent."""
        return Stream(
            [generator(seed, self.decision, purpose, device=self.device) for seed in self.seeds]
        )
