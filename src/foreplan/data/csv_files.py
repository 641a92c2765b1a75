"""CSV files as people save them, and as spreadsheets can safely open them."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from foreplan.core.errors import DataError
from foreplan.core.files import write_atomic

Decimal = Literal["point", "comma"]
Lacks = Callable[[Sequence[str]], str | None]

LARGEST_FILE = 500_000_000
_SEPARATORS = ",;\t|"
_ROWS_ABOVE_HEADER = 100
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_NO_VALUE = {"", "nan", "na", "n/a", "#n/a", "null", "none", "-"}
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(?:(?:[1-9]\d{{0,2}}(?:[{group} '’\u00a0\u202f]\d{{3}})+|\d+)(?:[{point}]\d*)?"
        rf"|[{point}]\d+)(?:[eE][+-]?\d+)?"
    )
    for mark, point, group in (("point", ".", ","), ("comma", ",", "."))
}
_TO_PLAIN = {
    "point": str.maketrans("", "", ", '’\u00a0\u202f"),
    "comma": str.maketrans(",", ".", ". '’\u00a0\u202f"),
}


@dataclass(frozen=True)
class Sheet:
    path: Path
    separator: str
    lines: list[int]  # of each row in the file, from 1
    columns: dict[str, list[str]]  # by `column_key`

    def where(self, row: int) -> str:
        return f"{self.path.name} line {self.lines[row]}"

    def texts(self, column: str) -> list[str]:
        """The column, less the apostrophe that keeps a spreadsheet from running a cell."""
        return [
            cell[1:] if cell[:1] == "'" and cell[1:].startswith(_FORMULA_STARTS) else cell
            for cell in self.columns[column]
        ]

    def labels(self, column: str, numeric: bool = False) -> list[str]:
        """With `numeric`, 7, 07 and 7.0 are one label."""
        cells = self.texts(column)
        labels: dict[str, str] = {}
        spellings: dict[str, str] = {}
        for row, cell in enumerate(cells):
            if cell in labels:
                continue
            if not cell:
                raise DataError(f"{self.where(row)} has no {column}; fill it in or remove the line")
            whole, _, fraction = cell.replace(",", ".").partition(".")
            is_whole = (
                numeric and whole.isdecimal() and not fraction.strip("0") and len(fraction) != 3
            )
            text = unicodedata.normalize("NFC", " ".join(cell.split()))
            label = labels[cell] = (whole.lstrip("0") or "0") if is_whole else text
            if (other := spellings.setdefault(label.casefold(), label)) != label:
                raise DataError(
                    f"{self.where(row)}: {column} {cell!r} differs from {other!r} only in case; "
                    "spell them alike if they are one, and apart if they are two"
                )
        return [labels[cell] for cell in cells]

    def numbers(self, column: str, decimal: Decimal | None = None) -> list[float]:
        """The column as finite numbers, with NaN where a cell says that it has no value."""
        cells = [cell.replace("−", "-") for cell in self.texts(column)]
        filled = [row for row, cell in enumerate(cells) if cell.lower() not in _NO_VALUE]
        marks = [decimal] if decimal else list(_NUMBER)
        misfits = {
            mark: [row for row in filled if not _NUMBER[mark].fullmatch(cells[row])]
            for mark in marks
        }
        mark = min(marks, key=lambda mark: len(misfits[mark]))
        if bad := misfits[mark]:
            named = "; ".join(f"{self.where(row)}: {cells[row]!r}" for row in bad[:5])
            raise DataError(
                f"{len(bad)} of column {column!r} are not numbers with a decimal {mark} ({named}); "
                "correct them"
            )
        if len(marks) == 2 and not any(misfits.values()):
            # 1,234 is always in doubt. So is 1.234 in a file that avoids the comma as a separator.
            doubtful = ",." if self.separator == ";" else ","
            for row in filled:
                if any(character in cells[row] for character in doubtful):
                    raise DataError(
                        f"{self.where(row)}: {cells[row]!r} in column {column!r} may hold a "
                        "decimal mark or a thousands mark; say which with --decimal point|comma"
                    )
        values = [math.nan] * len(cells)
        for row in filled:
            values[row] = float(cells[row].translate(_TO_PLAIN[mark]))
            if math.isinf(values[row]):
                raise DataError(f"{self.where(row)}: {cells[row]!r} is too large a number")
        return values


def column_key(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def read_sheet(path: Path, required: Sequence[str], lacks: Lacks = lambda header: None) -> Sheet:
    """The table under the first row that names all `required` columns, and `lacks` nothing."""
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise DataError(f"{path} is over the limit of {LARGEST_FILE // 10**6} MB")
        text = path.read_text(encoding="utf-8-sig")
        separator, header_line, header = _find_header(path, text, required, lacks)
        reader = _reader(text, separator)
        body = [(reader.line_num, row) for row in reader if reader.line_num > header_line]
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text; save it as 'CSV UTF-8'") from None
    except csv.Error as error:
        raise DataError(f"{path} is not a valid CSV file ({error}); check its quotes") from None

    width = max(index for index, name in enumerate(header) if name) + 1
    lines, rows = [], []
    for line, raw in body:
        row = [cell.strip() for cell in raw]
        if not any(row) or _repeats(header, row):
            continue
        if any(row[width:]) or any(name in required for name in header[len(row) :]):
            raise DataError(
                f"{path.name} line {line} has {len(row)} cells and the header has {width}: "
                f"{separator.join(raw)[:80]!r}; mend or remove that line"
            )
        lines.append(line)
        rows.append(row[:width] + [""] * (width - len(row)))
    if not rows:
        raise DataError(f"{path} has a header but no rows")
    columns = zip(header, zip(*rows, strict=True), strict=False)
    return Sheet(path, separator, lines, {name: list(cells) for name, cells in columns if name})


def _reader(text: str, separator: str) -> Any:
    return csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)


def _repeats(header: list[str], row: list[str]) -> bool:
    """Files that were joined end to end repeat their header."""
    return all(column_key(cell) == name for cell, name in zip(row, header, strict=False))


def _find_header(
    path: Path, text: str, required: Sequence[str], lacks: Lacks
) -> tuple[str, int, list[str]]:
    def nearness(names: list[str]) -> tuple[int, int]:
        return len(set(required) & set(names)), sum(name[:1].isalpha() for name in names)

    nearest: list[str] = []
    for number, line in enumerate(islice(io.StringIO(text), _ROWS_ABOVE_HEADER), 1):
        for separator in _SEPARATORS:
            header = [column_key(cell) for cell in next(_reader(line, separator), [])]
            if set(required) <= set(header) and not lacks(header):
                for name in filter(None, header):
                    if header.count(name) > 1:
                        raise DataError(f"{path.name} has two columns named {name!r}; rename one")
                return separator, number, header
            nearest = max(nearest, header, key=nearness)
    absent = ", ".join(repr(name) for name in required if name not in nearest)
    found = f" (its columns are {', '.join(nearest)})" if nearest else ""
    raise DataError(f"{path.name} has no {f'column {absent}' if absent else lacks(nearest)}{found}")


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]], columns: Iterable[str]) -> None:
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, list(columns), lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: _as_text(value) for key, value in row.items()} for row in rows)
    write_atomic(path, buffer.getvalue())


def _as_text(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value
