"""Saving and restoring a learner that is a network and a few named parts."""

from collections.abc import Mapping
from typing import Protocol

from torch import Tensor, nn

from foreplan.core.settings import section
from foreplan.core.tensor_files import prefixed


class Part(Protocol):
    def snapshot(self) -> dict[str, Tensor]: ...

    def restore(self, snapshot: dict[str, Tensor]) -> None: ...


class Resumable:
    def __init__(self, network: nn.Module, parts: Mapping[str, Part]) -> None:
        self._saved_network, self._saved_parts = network, parts

    def snapshot(self) -> dict[str, Tensor]:
        tensors = prefixed("network", self._saved_network.state_dict())
        for name, part in self._saved_parts.items():
            tensors |= prefixed(name, part.snapshot())
        return tensors

    def restore(self, snapshot: dict[str, Tensor]) -> None:
        self._saved_network.load_state_dict(section(snapshot, "network"))
        for name, part in self._saved_parts.items():
            part.restore(section(snapshot, name))
