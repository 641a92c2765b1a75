"""What the jobs that work on a trained run share: their checks, and their folder."""

from pathlib import Path
from typing import Any

from foreplan.core.errors import FolderError, SettingsError
from foreplan.core.settings import Settings, differences
from foreplan.runtime.run import Run
from foreplan.study.design import digest


def require_range(name: str, value: float | None, least: float, most: float) -> None:
    if value is not None and not least <= value <= most:
        raise SettingsError(f"{name} must be from {least:,} to {most:,}, not {value}")


def require_search(run: Run, consequence: str) -> None:
    if not run.planner.rollouts:
        raise SettingsError(
            f"this run acts with its policy alone, so {consequence}. To look at a planner in "
            "place of that policy, set planner.algorithm"
        )


def folder_for(run: Run, out: str | Path | None, job: str, request: Any) -> Path:
    """By default inside the run, and named by the request: none overwrites another's results."""
    return run.path / f"{job}-{digest(request)[:6]}" if out is None else Path(out)


def require_same(folder: Path, recorded: Settings, asked: Settings) -> None:
    if changes := differences(recorded.flat(), asked.flat()):
        raise FolderError(
            f"{folder} holds results for another request ({'; '.join(changes[:3])}). "
            "Repeat its command to resume it, or name a new folder"
        )
