"""Tensors on disk, as safetensors: loading one never runs code."""

from collections.abc import Mapping
from pathlib import Path

import safetensors
import safetensors.torch
from torch import Tensor

from foreplan.core.errors import FolderError
from foreplan.core.files import write_atomic


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    write_atomic(path, safetensors.torch.save(plain))


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load(path.read_bytes())
    except (OSError, safetensors.SafetensorError) as error:
        raise FolderError(f"cannot read {path} ({error}); restore it from a copy") from None


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The inverse of `settings.section`, to keep several groups of tensors in one file."""
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}
