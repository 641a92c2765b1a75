"""What each column or array of a log is for, by its usual name or the user's."""

import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from foreplan.core.errors import DataError
from foreplan.core.settings import unknown
from foreplan.data.csv_files import column_key

Columns = Mapping[str, str | Sequence[str]]
"""The file's names for each role, as {"observation": ["angle", "speed"], "action": "volts"}."""

Names = dict[str, list[str]]
Flags = NDArray[np.bool_]

VECTORS = "observation", "next_observation", "action"
FLAGS = "terminated", "truncated", "done", "first"
SORTED_BY_NAME = "That is the order of their names, and not of the file."
NO_FLAG = "If it marks no ends, turn its role off, as with --column first="
_SEEN = r"(?:observations?|obs|states?)"
_USUAL_NAMES = {
    "observation": _SEEN,
    "next_observation": rf"(?:next_?{_SEEN}|{_SEEN}_next|{_SEEN}[_.\[(\d].*_next(?!_?[a-z]))",
    "action": r"(?:actions?|act)(?!_(?:(?:log_?)?probs?|logp|logits?|mask|next)(?![a-z]))",
    "reward": r"rewards?",
    "episode": r"episodes?(?:_(?:ids?|index|number|no))?",
    "terminated": r"terminated|(?:is_)?terminals?|terminations?",
    "truncated": r"truncated|truncations?|timeouts?|is_last",
    "done": r"dones?",
    "first": r"episode_starts?|is_first",
    "step": r"step|time_?step|time|t|time_?\(m?s\)|time_m?s",
}
_PART = r"(?:[_.\[(\d].*)?"


def named_roles(given: Columns) -> Names:
    for role in given.keys() - _USUAL_NAMES.keys():
        raise unknown("role of a column", role, _USUAL_NAMES)
    lists = {role: own.split(",") if isinstance(own, str) else own for role, own in given.items()}
    return {role: [column_key(n) for n in own if n.strip()] for role, own in lists.items()}


def find_roles(names: Iterable[str], named: Names, in_parts: bool) -> Names:
    """With `in_parts`, a vector may be spread over names with suffixes, as `obs_0`."""
    free = [name for name in names if not any(name in own for own in named.values())]
    found = {
        role: [n for n in free if re.fullmatch(usual + _PART * (in_parts and role in VECTORS), n)]
        for role, usual in _USUAL_NAMES.items()
    }
    found["observation"] = [n for n in found["observation"] if n not in found["next_observation"]]
    found["step"] = sorted(found["step"], key=lambda name: "step" not in name)[:1]
    return found | named


def require_single(file: str, names: Names, roles: Iterable[str]) -> None:
    for role in roles:
        if len(names[role]) > 1:
            listed = ", ".join(names[role])
            raise DataError(f"{file} has several {role} columns ({listed}); name one, as {role}=")


def left_out(present: Iterable[str], names: Names) -> list[str]:
    unused = [name for name in present if not any(name in own for own in names.values())]
    return [f"Columns left out: {', '.join(unused)}."] if unused else []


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
    limit = _shared_limit(lengths[flags["done"][is_last]]) or lengths.max()
    if np.median(lengths) == 1 and flags["done"].mean() < 0.5:  # shuffled steps show no lengths
        note = "`done` is read as the task's end. For time limits, give --column truncated=done."
        return flags["done"], [note] if flags["done"].any() else []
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
