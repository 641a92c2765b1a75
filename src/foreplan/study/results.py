"""Per-episode returns by arm, from a study's folder or from anyone's CSV file."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from foreplan.core.errors import DataError
from foreplan.core.settings import unknown
from foreplan.data.csv_files import Decimal, Sheet, column_key, read_sheet
from foreplan.study.spec import MOST_ARMS

Cell = tuple[str, str]
"""A run and an episode: what pairs the arms."""

_REQUIRED = ("arm", "episode", "return")
_NUMERIC = ("population", "elites", "elite_ratio", "model_steps")
_COLUMNS = (*_REQUIRED, "run", "seed", *_NUMERIC, "elite_rule")


@dataclass
class Results:
    returns: dict[str, dict[Cell, float]]  # by arm, in order
    cells: list[Cell]  # those that every arm should have
    settings: dict[str, dict[str, Any]]  # by arm: what is known of its planner
    notes: list[str] = field(default_factory=list)

    @property
    def runs(self) -> list[str]:
        return list(dict.fromkeys(run for run, _ in self.cells))


def describe_cell(cell: Cell) -> str:
    return f"episode {cell[1]}" + (f" of run {cell[0]}" if cell[0] else "")


def read_results(
    path: Path, columns: Mapping[str, str] | None = None, decimal: Decimal | None = None
) -> Results:
    """`columns` gives the file's names for ours, such as {"return": "score"}."""
    for name in (columns or {}).keys() - set(_COLUMNS):
        raise unknown("column", name, _COLUMNS)
    theirs = {name: column_key(column) for name, column in (columns or {}).items()}
    names = {name: name for name in _COLUMNS if name not in theirs.values() or name in _REQUIRED}
    names |= theirs
    sheet = read_sheet(path, [names[name] for name in dict.fromkeys([*_REQUIRED, *theirs])])
    names = {name: column for name, column in names.items() if column in sheet.columns}

    arms, episodes = sheet.labels(names["arm"]), sheet.labels(names["episode"], numeric=True)
    has_runs = "run" in names and any(sheet.columns[names["run"]])
    runs = sheet.labels(names["run"], numeric=True) if has_runs else [""] * len(arms)
    cells = list(zip(runs, episodes, strict=True))
    rows: dict[str, dict[Cell, int]] = {arm: {} for arm in arms}
    if len(rows) > MOST_ARMS:
        raise DataError(f"{path.name} has {len(rows):,} arms, over the limit of {MOST_ARMS:,}")
    for row, (arm, cell) in enumerate(zip(arms, cells, strict=True)):
        if (first := rows[arm].setdefault(cell, row)) != row:
            raise DataError(
                f"{sheet.where(row)} is a duplicate of line {sheet.lines[first]}: arm {arm!r}, "
                f"{describe_cell(cell)}. Remove one or, if they come from different training "
                "seeds, tell them apart in a column named run"
            )

    if len(rows) < 2:
        raise DataError(f"{path.name} has one arm; a comparison needs at least two")
    arms_with = Counter(cells)
    for arm, own in rows.items():
        if all(arms_with[cell] == 1 for cell in own):
            raise DataError(
                f"{sheet.where(min(own.values()))}: arm {arm!r} shares no episode with another. "
                "Remove it if it is a total; otherwise number every arm's episodes alike"
            )

    values = sheet.numbers(names["return"], decimal)
    results = Results(
        returns={
            arm: {cell: values[row] for cell, row in own.items() if not math.isnan(values[row])}
            for arm, own in rows.items()
        },
        cells=list(dict.fromkeys(cells)),
        settings=_settings(sheet, names, rows, decimal),
    )
    if empty := [sheet.lines[row] for row, value in enumerate(values) if math.isnan(value)]:
        shown = ", ".join(map(str, empty[:10])) + (", ..." if len(empty) > 10 else "")
        results.notes.append(f"{len(empty)} rows have no number as their return (line {shown}).")
    if "seed" in names:
        seeds: dict[Cell, str] = {}
        for row, (cell, seed) in enumerate(zip(cells, sheet.texts(names["seed"]), strict=True)):
            if seed and seeds.setdefault(cell, seed) != seed:
                results.notes.append(
                    f"The arms' seeds differ in {describe_cell(cell)} ({sheet.where(row)}), so "
                    "the episodes may not be true pairs."
                )
                break
    return results


def _settings(
    sheet: Sheet,
    names: Mapping[str, str],
    rows: Mapping[str, Mapping[Cell, int]],
    decimal: Decimal | None,
) -> dict[str, dict[str, Any]]:
    """What the optional columns say of each arm, where they say one thing."""
    settings: dict[str, dict[str, Any]] = {arm: {} for arm in rows}
    columns = {name: names[name] for name in (*_NUMERIC, "elite_rule") if name in names}
    if "population" in columns:
        # These tell one sweep from another. They come with PyTorch, which is slow to import.
        from foreplan.planning.presets import planner_keys

        others = ({*planner_keys(), "precision"} & sheet.columns.keys()) - columns.keys()
        columns |= {name: name for name in sorted(others)}
    for name, column in columns.items():
        values: list[Any] = [cell.lower() for cell in sheet.texts(column)]
        if name in _NUMERIC and not any(":" in value for value in values):
            values = [None if math.isnan(x) else x for x in sheet.numbers(column, decimal)]
        for arm, own in rows.items():
            found = [values[row] for row in own.values() if values[row] not in ("", None)]
            if found and name == "model_steps":
                settings[arm][name] = float(np.mean(found))
            elif len(set(found)) == 1:
                settings[arm][name] = found[0]
    return settings
