"""Plant or robot logs in a CSV file, with one row per step."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from foreplan.core.errors import DataError
from foreplan.core.settings import unknown
from foreplan.data.csv_files import Decimal, Sheet, column_key, read_sheet
from foreplan.data.logs import (
    ActionKind,
    Logs,
    Steps,
    as_logs,
    first_unusable,
    used_rows,
    with_breaks,
)

Columns = Mapping[str, str | Sequence[str]]
"""The file's names for each role, as {"observation": ["angle", "speed"], "action": "volts"}."""

_PART = r"(?:[_.\[(\d].*)?"
_USUAL_NAMES = {
    "observation": rf"(?:observations?|obs|states?){_PART}",
    "next_observation": rf"next_?(?:observations?|obs|states?){_PART}",
    "action": rf"(?:actions?|act){_PART}",
    "reward": r"rewards?",
    "episode": r"episode(?:_(?:id|index|number|no))?",
    "terminated": r"terminated|terminals?|terminations?",
    "truncated": r"truncated|truncations?|timeouts?",
    "done": r"dones?",
    "step": r"step|time_?step|time|t|time_?\(m?s\)|time_m?s",
}
_TAKE_MANY = "observation", "next_observation", "action"
_YES, _NO = {"1", "1.0", "1,0", "true", "yes"}, {"", "0", "0.0", "0,0", "false", "no"}
_LONGEST_PAUSE = 1.5  # times the usual time between rows
_FEW_VALUES = 20


def read_csv_logs(
    path: Path, given: Columns, kind: ActionKind | None, decimal: Decimal | None
) -> Logs:
    sheet, names = _find_columns(path, given)
    order, is_last = _episode_order(sheet, names)
    flags = {
        role: _flags(sheet, names[role])[order] for role in ("terminated", "truncated", "done")
    }
    is_last = is_last | flags["terminated"] | flags["truncated"] | flags["done"]
    order = _in_time_order(sheet, names["step"], order, is_last, decimal)
    flags = {role: _flags(sheet, names[role])[order] for role in flags}
    used = used_rows(is_last, bool(names["next_observation"]))

    def numbers(role: str, needed: NDArray[np.bool_] | bool) -> NDArray[np.float64]:
        return np.stack([_numbers(sheet, name, order, needed, decimal) for name in names[role]], 1)

    actions = numbers("action", used)
    steps = Steps(
        numbers("observation", True),
        actions,
        numbers("reward", used)[:, 0] if names["reward"] else None,
        numbers("next_observation", True) if names["next_observation"] else None,
        flags["terminated"],
        is_last,
    )
    logs = as_logs(with_breaks(steps), kind or _evident_kind(names["action"], actions[used]))
    logs.notes += [f"The {role} is: {', '.join(names[role])}." for role in _TAKE_MANY[::2]]
    if unused := [name for name in sheet.columns if not any(name in own for own in names.values())]:
        logs.notes.append(f"Columns left out: {', '.join(unused)}.")
    if flags["done"].any() and not names["terminated"]:
        logs.notes.append(
            "`done` is read as a time limit. If it marks failures, name it as `terminated`."
        )
    return logs


def _find_columns(path: Path, given: Columns) -> tuple[Sheet, dict[str, list[str]]]:
    for role in given.keys() - _USUAL_NAMES.keys():
        raise unknown("role of a column", role, _USUAL_NAMES)
    named = {
        role: [
            column_key(n) for n in (own.split(",") if isinstance(own, str) else own) if n.strip()
        ]
        for role, own in given.items()
    }
    required = [name for own in named.values() for name in own]

    def roles(header: Sequence[str]) -> dict[str, list[str]]:
        free = [name for name in header if name not in required]
        found = {
            r: [n for n in free if re.fullmatch(usual, n)] for r, usual in _USUAL_NAMES.items()
        }
        return found | named

    def lacks(header: Sequence[str]) -> str | None:
        for role in ("observation", "action"):
            if not roles(header)[role]:
                return f"{role} column; name the columns with --{role} a,b"
        return None

    sheet = read_sheet(path, required, lacks)
    names = roles(list(sheet.columns))
    names["step"] = sorted(names["step"], key=lambda name: "step" not in name)[:1]
    for role, own in names.items():
        if len(own) > 1 and role not in _TAKE_MANY:
            raise DataError(f"{path.name} has several {role} columns ({', '.join(own)}); name one")
        if role in _TAKE_MANY and role not in named:
            # By name, so that moving a column does not change what the controller takes.
            own.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(9), name))
    return sheet, names


def _episode_order(
    sheet: Sheet, names: Mapping[str, list[str]]
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Rows grouped by episode, in the order of the file, and where each group ends."""
    labels = (
        sheet.labels(names["episode"][0], True) if names["episode"] else [""] * len(sheet.lines)
    )
    numbers: dict[str, int] = {}
    episode = np.array([numbers.setdefault(label, len(numbers)) for label in labels])
    order = episode.argsort(kind="stable")
    if not names["step"] and len(back := np.flatnonzero(np.diff(episode) < 0)):
        raise DataError(
            f"{sheet.where(back[0] + 1)} goes back to episode {labels[back[0] + 1]!r}. If that is "
            "another episode, give it its own number; if not, add a step column"
        )
    return order, np.append(np.diff(episode[order]) != 0, True)


def _in_time_order(
    sheet: Sheet,
    name: list[str],
    order: NDArray[np.int64],
    is_last: NDArray[np.bool_],
    decimal: Decimal | None,
) -> NDArray[np.int64]:
    """Sorts each episode by its step or time, and refuses a missing or a repeated row."""
    if not name or is_last[:-1].all():
        return order
    times = _numbers(sheet, name[0], order, True, decimal)
    by_time = np.lexsort((times, np.append(0, is_last[:-1].cumsum())))
    order, pauses, within = order[by_time], np.diff(times[by_time]), ~is_last[:-1]
    usual = np.median(pauses[within])
    if len(odd := np.flatnonzero(within & ((pauses <= 0) | (pauses > _LONGEST_PAUSE * usual)))):
        before, row = order[odd[0]], order[odd[0] + 1]
        cells, fault = sheet.columns[name[0]], "a gap" if pauses[odd[0]] else "a repeat"
        raise DataError(
            f"{sheet.where(row)}, column {name[0]!r}: {fault}, from {cells[before]} to "
            f"{cells[row]}. Mend the rows, or start a new episode there in an episode column"
        )
    return order


def _numbers(
    sheet: Sheet,
    name: str,
    order: NDArray[np.int64],
    needed: NDArray[np.bool_] | bool,
    decimal: Decimal | None,
) -> NDArray[np.float64]:
    values: NDArray[np.float64] = np.array(sheet.numbers(name, decimal))[order]
    if (place := first_unusable(values, needed)) is not None:
        fault = "has no value" if np.isnan(values[place]) else "is too large a number"
        raise DataError(
            f"{sheet.where(order[place])}, column {name!r} {fault}; mend it, or remove the row "
            "and start a new episode after it"
        )
    return values


def _flags(sheet: Sheet, name: list[str]) -> NDArray[np.bool_]:
    cells = [cell.lower() for cell in sheet.texts(name[0])] if name else [""] * len(sheet.lines)
    for row, cell in enumerate(cells):
        if cell not in _YES and cell not in _NO:
            raise DataError(f"{sheet.where(row)}, column {name[0]!r}: {cell!r} is not 0 or 1")
    return np.array([cell in _YES for cell in cells])


def _evident_kind(names: Sequence[str], actions: NDArray[np.float64]) -> ActionKind:
    if len(names) == 1 and not (actions % 1).any() and 0 < len(np.unique(actions)) <= _FEW_VALUES:
        raise DataError(
            f"column {names[0]!r} holds only a few whole numbers; say whether values between them "
            "are allowed, with --action-kind continuous or discrete"
        )
    return "continuous"
