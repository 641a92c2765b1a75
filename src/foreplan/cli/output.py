"""Results go to standard output; progress goes to standard error."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from typing import Any

import typer

Show = Callable[[str, float, str], None]
"""Takes the stage, the share of it that is done, and a remark."""

_SECONDS_BETWEEN_LINES = 10
_SECONDS_BETWEEN_BARS = 0.2


def print_json(content: Any) -> None:
    print(json.dumps(content, allow_nan=False, default=os.fspath))


def print_lines(lines: Iterable[str], indent: str = "") -> None:
    for line in lines:
        print(indent + _printable(line))


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    print_lines("  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows))


def _printable(text: str) -> str:
    """A name from a file must not steer the terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def planner_line(planner: Mapping[str, Any]) -> str:
    keys = "algorithm", "horizon", "population", "iterations", "elites"
    return "Planner: " + " ".join(f"{key}={planner[key]}" for key in keys)


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


@contextmanager
def progress(resumable: bool = False) -> Iterator[Show]:
    """A bar with the time left on a terminal, and plain lines in a pipe or a log."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    console = Console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(20), TextColumn("{task.fields[text]}")
    bar = Progress(*columns, console=console, auto_refresh=False, disable=not console.is_terminal)
    task = bar.add_task("starting", total=1, text="")
    interval = _SECONDS_BETWEEN_BARS if console.is_terminal else _SECONDS_BETWEEN_LINES
    starts: dict[str, tuple[float, float]] = {}
    shown_at = time.monotonic()

    def show(stage: str, share: float, remark: str) -> None:
        nonlocal shown_at
        now = time.monotonic()
        began, first_share = starts.setdefault(stage, (now, share))
        if now - shown_at < interval:
            return
        shown_at, gained = now, share - first_share
        left = f"{duration((now - began) / gained * (1 - share))} left" if gained > 0 else ""
        text = ", ".join(filter(None, (f"{share:.0%}", left, remark)))
        if console.is_terminal:
            bar.update(task, description=stage, completed=share, text=text, refresh=True)
        else:
            print(f"{stage}: {text}", file=sys.stderr, flush=True)

    bar.live.transient = True
    try:
        # Whatever an environment prints must not spoil --json.
        with redirect_stdout(sys.stderr), bar.live if console.is_terminal else nullcontext():
            yield show
    except KeyboardInterrupt:
        if resumable:
            print("Stopped. The same command resumes.", file=sys.stderr)
        raise typer.Exit(130) from None
