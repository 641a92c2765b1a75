"""Tensors on disk, as safetensors with a checksum: loading one never runs code."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from foreplan.core.errors import FolderError
from foreplan.core.files import write_atomic

_NOTES = "foreplan"  # one key, since safetensors writes several in no fixed order


def write_tensors(path: Path, tensors: Mapping[str, Tensor], **notes: Any) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    metadata = {_NOTES: json.dumps({"checksum": _checksum(plain), **notes})}
    write_atomic(path, safetensors.torch.save(plain, metadata))


def read_tensors(path: Path) -> dict[str, Tensor]:
    return read_with_notes(path)[0]


def read_with_notes(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """A file that another tool saved has no notes, and so no checksum to fail."""
    try:
        # From one read, since training may replace the file at any moment.
        content = path.read_bytes()
        tensors = safetensors.torch.load(content)
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        notes = dict(json.loads(header.get("__metadata__", {}).get(_NOTES, "{}")))
    except (OSError, ValueError, TypeError, safetensors.SafetensorError) as error:
        raise FolderError(f"cannot read {path} ({error}); restore it from a copy") from None
    if notes and notes.get("checksum") != _checksum(tensors):
        raise FolderError(f"{path} is damaged: its checksum differs; restore it from a copy")
    return tensors, notes


def _checksum(tensors: Mapping[str, Tensor]) -> int:
    checksum = 0
    for name in sorted(tensors):
        if tensors[name].numel():
            content = tensors[name].reshape(-1).view(torch.uint8).numpy()
            checksum = zlib.crc32(content.data, checksum)
    return checksum


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The inverse of `settings.section`, to keep several groups of tensors in one file."""
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}
