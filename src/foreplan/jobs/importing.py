"""Another library's checkpoint, as an ordinary run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from foreplan.core.errors import FolderError
from foreplan.core.files import claim, require_ours
from foreplan.core.tensor_files import write_tensors
from foreplan.importers.checkpoint import as_run, read_checkpoint
from foreplan.report.run_report import write_run_report
from foreplan.runtime.run import Run
from foreplan.runtime.run_folder import SETTINGS_FILE, RunFolder


def import_run(
    path: str | Path,
    out: str | Path,
    *,
    env: str | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Run:
    """Turn an mbrl-lib PETS or PlaNet folder, or a TD-MPC2 file, into the run `out`.

    `env` names the environment where the checkpoint does not. No code from a file is run.
    """
    folder = RunFolder(out)
    require_ours(folder.path, SETTINGS_FILE)
    found = read_checkpoint(Path(path), env, overrides or {})
    run = as_run(found, folder, overrides or {})
    run.agent.policy(run.planner)  # refuses a planner that the agent cannot use
    with claim(folder.path, SETTINGS_FILE):
        if folder.weights.exists() or folder.resume.exists():
            raise FolderError(f"{folder.path} already holds a run; name a new folder")
        folder.write_settings(run.settings)
        write_tensors(folder.weights, run.agent.network.state_dict())
    write_run_report(run, None)
    return run
