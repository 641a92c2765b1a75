"""Logs as NumPy arrays with one row per step, mbrl-lib's replay buffer among them."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foreplan.core.errors import DataError
from foreplan.data.logs import (
    ActionKind,
    Logs,
    Steps,
    as_logs,
    first_unusable,
    used_rows,
    with_breaks,
)

MOST_BYTES = 16_000_000_000  # unpacked
_NAMES = {
    "observation": ("observation", "observations", "obs"),
    "next_observation": ("next_observation", "next_observations", "next_obs"),
    "action": ("action", "actions"),
    "reward": ("reward", "rewards"),
    "episode": ("episode", "episodes"),
    "terminated": ("terminated", "terminations", "terminals", "done", "dones"),
    "truncated": ("truncated", "truncations", "timeouts"),
    "ranges": ("trajectory_indices",),
}


def read_npz_logs(path: Path, kind: ActionKind | None) -> Logs:
    arrays = _read(path)
    ranges = arrays.pop("ranges", np.empty(0))
    rows = len(arrays["action"])
    if len(arrays["observation"]) == rows + 1 and "next_observation" not in arrays:
        seen = arrays["observation"]  # one episode, with the observation after its last action
        arrays |= {"observation": seen[:-1], "next_observation": seen[1:]}
    for role, values in arrays.items():
        if len(values) != rows or (role in list(_NAMES)[3:] and values.size != rows):
            raise DataError(
                f"{path.name}: {role} has shape {list(values.shape)}, and there are {rows} "
                "actions; every array needs one row per step"
            )
    is_last = np.arange(rows) == rows - 1
    if ranges.size:  # a ring buffer's rows outside these are stale
        spans = [np.arange(first, min(end, rows)) for first, end in ranges.astype(int)]
        is_last = np.concatenate([span == span[-1] for span in spans if len(span)])
        arrays = {role: values[np.concatenate(spans)] for role, values in arrays.items()}
    ends = [arrays.get(role, is_last & False).ravel() != 0 for role in ("terminated", "truncated")]
    is_last |= ends[0] | ends[1]
    if "episode" in arrays:
        is_last[:-1] |= np.diff(arrays["episode"].ravel()) != 0
    used = used_rows(is_last, "next_observation" in arrays)
    for role, values in arrays.items():
        if (row := first_unusable(values, role == "observation" or used)) is not None:
            raise DataError(f"{path.name}: {role} is not finite in row {row}")

    actions, following = arrays["action"], arrays.get("next_observation")
    steps = Steps(
        _as_observations(arrays["observation"]),
        actions.reshape(len(actions), -1),
        arrays.get("reward"),
        None if following is None else _as_observations(following),
        ends[0],
        is_last,
    )
    evident: ActionKind = "continuous" if actions.dtype.kind == "f" else "discrete"
    # mbrl-lib adds noise to each frame that it stores, so only its ranges tell episodes apart.
    return as_logs(steps if ranges.size else with_breaks(steps), kind or evident)


def _read(path: Path) -> dict[str, NDArray[Any]]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MOST_BYTES:
                raise DataError(f"{path} unpacks to over the limit of {MOST_BYTES // 10**9} GB")
        with np.load(path, allow_pickle=False) as file:
            keys = {key.lower(): key for key in file}
            found = {role: [keys[n] for n in own if n in keys] for role, own in _NAMES.items()}
            arrays = {role: np.atleast_1d(file[own[0]]) for role, own in found.items() if own}
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"cannot read {path} as plain NumPy arrays: {error}") from None
    for role in ("observation", "action"):
        if not arrays.get(role, np.empty(0)).size:
            raise DataError(
                f"{path.name} has no {role} array, or an empty one; it has {list(keys)}"
            )
    for role, values in arrays.items():
        if values.dtype.kind not in "biuf":
            raise DataError(f"{path.name}: {role} holds {values.dtype}, not numbers")
    return arrays


def _as_observations(values: NDArray[Any]) -> NDArray[Any]:
    """mbrl-lib keeps frames as floats from 0 to 256."""
    if values.ndim == 4 and values.dtype.kind == "f" and values.min() >= 0 and values.max() > 2:
        return values.clip(max=255).astype(np.uint8)
    return values[:, None] if values.ndim == 1 else values
