"""Plant or robot logs in a CSV file, with one row per step."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from foreplan.core.errors import DataError
from foreplan.data.csv_files import Decimal, Sheet, read_sheet
from foreplan.data.ends import FLAGS, episode_ends
from foreplan.data.logs import (
    ActionKind,
    Logs,
    Steps,
    as_logs,
    first_unusable,
    used_rows,
    with_breaks,
)
from foreplan.data.roles import (
    SORTED_BY_NAME,
    VECTORS,
    Columns,
    Names,
    find_roles,
    left_out,
    named_roles,
    require_single,
)

_GIVEN = "observation", "action"
_YES, _NO = {"1", "1.0", "1,0", "true", "yes"}, {"", "0", "0.0", "0,0", "false", "no"}
_LONGEST_PAUSE = 1.5  # times the usual time between rows
_FEW_VALUES = 20


def read_csv_logs(
    path: Path, given: Columns, kind: ActionKind | None, decimal: Decimal | None
) -> Logs:
    sheet, names = _find_columns(path, named := named_roles(given))
    sorted_anew = [_sort_parts(names[role]) for role in _GIVEN if role not in named]
    if names["next_observation"] and "next_observation" not in named:
        names["next_observation"] = _paired(names, "observation" in named)
    order, is_last = _episode_order(sheet, names)
    flags = {role: _flags(sheet, names[role][0]) for role in FLAGS if names[role]}
    rows = np.arange(len(order))
    times = _numbers(sheet, names["step"][0], rows, True, decimal) if names["step"] else None
    if times is not None:
        order = _oldest_first(order, is_last, times, bool(names["episode"]))
    is_last = episode_ends({role: own[order] for role, own in flags.items()}, is_last)
    if times is not None:
        order = _in_time_order(sheet, names["step"][0], times, order, is_last)
    used = used_rows(is_last, bool(names["next_observation"]))

    def numbers(role: str, needed: NDArray[np.bool_] | bool) -> NDArray[np.float64]:
        return np.stack([_numbers(sheet, name, order, needed, decimal) for name in names[role]], 1)

    actions = numbers("action", used)
    steps = Steps(
        numbers("observation", True),
        actions,
        numbers("reward", used)[:, 0] if names["reward"] else None,
        numbers("next_observation", True) if names["next_observation"] else None,
        {role: own[order] for role, own in flags.items()},
        is_last,
    )
    logs = as_logs(with_breaks(steps), kind or _evident_kind(names["action"], actions[used]))
    orders = [f"The {role} is: {', '.join(names[role])}." for role in _GIVEN]
    logs.notes += [*orders, *[SORTED_BY_NAME] * any(sorted_anew)]
    logs.notes += left_out(sheet.columns, names)
    return logs


def _find_columns(path: Path, named: Names) -> tuple[Sheet, Names]:
    def lacks(header: Sequence[str]) -> str | None:
        for role in _GIVEN:
            if not find_roles(header, named, True)[role]:
                return f"{role} column; name the columns with --{role} a,b"
        return None

    sheet = read_sheet(path, [name for own in named.values() for name in own], lacks)
    names = find_roles(sheet.columns, named, True)
    require_single(path.name, names, [role for role in names if role not in VECTORS])
    return sheet, names


def _sort_parts(names: list[str]) -> bool:
    """So that moving a column changes nothing. True if more than their numbers moved them."""
    before = [re.sub(r"\d+", "", name) for name in names]
    names.sort(key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(9), name))
    return before != [re.sub(r"\d+", "", name) for name in names]


def _paired(names: Names, order_is_stated: bool) -> list[str]:
    """The next observation's columns, in the order of the observation's."""
    seen, following = names["observation"], names["next_observation"]
    by_stem = {re.sub(r"^next_?|_next", "", name): name for name in following}
    if by_stem.keys() >= set(seen):
        return [by_stem[name] for name in seen]
    if order_is_stated and len(following) > 1:
        raise DataError(
            f"it is not clear which of {', '.join(following)} follows which observation column; "
            "list them in that order, with --column next_observation=a,b"
        )
    _sort_parts(following)
    return following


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


def _oldest_first(
    order: NDArray[np.int64], is_last: NDArray[np.bool_], times: NDArray[np.float64], labelled: bool
) -> NDArray[np.int64]:
    """An end's flag means something only once the rows run forwards."""
    by_time = order[_by_time(times[order], is_last)]
    if labelled and np.diff(times[by_time])[~is_last[:-1]].all():
        return by_time
    # The time may start again at each end, so only the direction is known.
    newest_first = np.sign(np.diff(times[order])).sum() < 0
    return order[_by_time(-np.arange(len(order), dtype=float), is_last)] if newest_first else order


def _by_time(times: NDArray[np.float64], is_last: NDArray[np.bool_]) -> NDArray[np.int64]:
    return np.lexsort((times, np.append(0, is_last[:-1].cumsum())))


def _in_time_order(
    sheet: Sheet,
    name: str,
    times: NDArray[np.float64],
    order: NDArray[np.int64],
    is_last: NDArray[np.bool_],
) -> NDArray[np.int64]:
    """Sorts each episode by its step or time, and refuses a missing or a repeated row."""
    if is_last[:-1].all():
        return order
    order = order[_by_time(times[order], is_last)]
    pauses, within = np.diff(times[order]), ~is_last[:-1]
    usual = np.median(pauses[within])
    if len(odd := np.flatnonzero(within & ((pauses <= 0) | (pauses > _LONGEST_PAUSE * usual)))):
        before, row = order[odd[0]], order[odd[0] + 1]
        cells, fault = sheet.columns[name], "a gap" if pauses[odd[0]] else "a repeat"
        raise DataError(
            f"{sheet.where(row)}, column {name!r}: {fault}, from {cells[before]} to "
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


def _flags(sheet: Sheet, name: str) -> NDArray[np.bool_]:
    cells = [cell.lower() for cell in sheet.texts(name)]
    for row, cell in enumerate(cells):
        if cell not in _YES and cell not in _NO:
            raise DataError(
                f"{sheet.where(row)}, column {name!r}: {cell!r} is not 0 or 1. "
                "If it marks no ends, turn its role off, as with --column first="
            )
    return np.array([cell in _YES for cell in cells])


def _evident_kind(names: Sequence[str], actions: NDArray[np.float64]) -> ActionKind:
    if len(names) == 1 and not (actions % 1).any() and 0 < len(np.unique(actions)) <= _FEW_VALUES:
        raise DataError(
            f"column {names[0]!r} holds only a few whole numbers; say whether values between them "
            "are allowed, with --action-kind continuous or discrete"
        )
    return "continuous"
