"""Where a log's episodes end, and whether the task or a time limit ended them."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

FLAGS = "terminated", "truncated", "done", "first"
Flags = NDArray[np.bool_]


def episode_ends(flags: Mapping[str, Flags], is_last: Flags) -> Flags:
    """`is_last`, and the further ends that the flags mark."""
    for role, values in flags.items():
        is_last = is_last | (np.append(values[1:], True) if role == "first" else values)
    return is_last


def true_ends(flags: Mapping[str, Flags], is_last: Flags) -> tuple[Flags, list[str]]:
    """Where the task itself ended, and a note if that is inferred."""
    if "terminated" in flags or "done" not in flags:
        return flags.get("terminated", np.zeros_like(is_last)), []
    if "truncated" in flags:
        return flags["done"] & ~flags["truncated"], []
    lengths, early = np.diff(np.flatnonzero(is_last), prepend=-1), np.zeros_like(is_last)
    if np.median(lengths) == 1 and flags["done"].mean() < 0.5:  # shuffled steps show no lengths
        note = "`done` is read as the task's end. For time limits, give --column truncated=done."
        return flags["done"], [note] if flags["done"].any() else []
    limit = _shared_limit(lengths[flags["done"][is_last]]) or lengths.max()
    early[is_last] = lengths < limit
    note = (
        f"`done` is read as a time limit in episodes of {limit} rows or more, and as the task's "
        "end in others. To change that, give --column terminated=done or truncated=done."
    )
    return flags["done"] & early, [note] if flags["done"].any() else []


def _shared_limit(lengths: NDArray[np.int64]) -> int:
    """The greatest length that several episodes share and fewer pass, give or take a row; or 0."""
    values, counts = np.unique(lengths, return_counts=True)
    shared = values[(counts > 1) & (counts > len(lengths) - counts.cumsum())]
    return int(shared[shared >= shared[-1] - 1][0]) if len(shared) else 0
