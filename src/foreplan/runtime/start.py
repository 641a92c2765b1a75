"""Starting a run in a folder, or going on with the one that is there."""

from collections.abc import Callable
from pathlib import Path

from foreplan.core.errors import FolderError
from foreplan.core.files import claim
from foreplan.core.settings import differences
from foreplan.runtime.dashboard import require_tensorboard
from foreplan.runtime.run import Run
from foreplan.runtime.run_folder import SETTINGS_FILE, RunFolder
from foreplan.runtime.run_settings import RunSettings
from foreplan.runtime.training import Trainer

_MAY_CHANGE_ON_RESUME = ("train.", "compute.")


def train_run(settings: RunSettings, out: str | Path, trainer_for: Callable[[Run], Trainer]) -> Run:
    if settings.train.tensorboard:
        require_tensorboard()
    folder = RunFolder(out)
    run = Run(folder, settings)
    run.agent.policy(settings.planner)  # refuses a planner that the agent cannot use
    with claim(folder.path, SETTINGS_FILE):
        if folder.settings.exists():
            _require_resumable(folder, settings)
        trainer = trainer_for(run)
        folder.write_settings(settings)
        trainer.train()
    return run


def _require_resumable(folder: RunFolder, settings: RunSettings) -> None:
    changed = differences(folder.read_settings().flat(), settings.flat())
    if fixed := [change for change in changed if not change.startswith(_MAY_CHANGE_ON_RESUME)]:
        raise FolderError(
            f"{folder.path} holds a run with other settings ({'; '.join(fixed[:3])}). "
            "To resume it, give those that it has; else name a new folder"
        )
    if folder.weights.exists() and not folder.resume.exists():
        raise FolderError(
            f"{folder.path} holds weights but no {folder.resume.name}, so its training cannot go "
            "on; name a new folder"
        )
