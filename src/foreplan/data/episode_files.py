"""One file per episode."""

from pathlib import Path

import numpy as np
import safetensors
import torch
from numpy.typing import NDArray

from foreplan.core.episode import Episode
from foreplan.core.errors import FolderError
from foreplan.core.settings import section
from foreplan.core.tensor_files import prefixed, read_tensors, write_tensors


def write_episode(path: Path, episode: Episode) -> None:
    tensors = {
        **prefixed("observations", episode.observations),
        "actions": episode.actions,
        "rewards": episode.rewards,
        "terminated": torch.tensor(episode.terminated),
        "simulator_steps": torch.tensor(episode.simulator_steps),
        "seed": torch.tensor(episode.seed),
    }
    write_tensors(path, tensors)


def read_episode(path: Path) -> Episode:
    tensors = read_tensors(path)
    return Episode(
        section(tensors, "observations"),
        tensors["actions"],
        tensors["rewards"],
        bool(tensors["terminated"]),
        int(tensors["simulator_steps"]),
        int(tensors["seed"]),
    )


def read_frames(path: Path, first: int, stop: int) -> NDArray[np.uint8]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            frames: NDArray[np.uint8] = file.get_slice("observations.image")[first:stop]
    except (OSError, safetensors.SafetensorError) as error:
        raise FolderError(f"cannot read {path} ({error}); restore it from a copy") from None
    return frames
