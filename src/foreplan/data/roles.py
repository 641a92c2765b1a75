"""What each column or array of a log is for, by its usual name or the user's."""

import re
from collections.abc import Iterable, Mapping, Sequence

from foreplan.core.errors import DataError
from foreplan.core.settings import unknown
from foreplan.data.csv_files import column_key

Columns = Mapping[str, str | Sequence[str]]
"""The file's names for each role, as {"observation": ["angle", "speed"], "action": "volts"}."""

Names = dict[str, list[str]]

VECTORS = "observation", "next_observation", "action"
SORTED_BY_NAME = "That is the order of their names, and not of the file."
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
            raise DataError(f"{file} has several {role} columns ({listed}); name one with --column")


def left_out(present: Iterable[str], names: Names) -> list[str]:
    unused = [name for name in present if not any(name in own for own in names.values())]
    return [f"Columns left out: {', '.join(unused)}."] if unused else []
