"""Another library's checkpoint, or a user's own model, as an ordinary run."""

from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from foreplan.core.errors import FolderError
from foreplan.core.files import claim, require_ours
from foreplan.core.tensor_files import write_tensors
from foreplan.envs.make import EnvSettings
from foreplan.importers.checkpoint import as_run, read_checkpoint
from foreplan.report.run_report import write_run_report
from foreplan.runtime.run import Run
from foreplan.runtime.run_folder import SETTINGS_FILE, RunFolder
from foreplan.runtime.run_settings import resolve_settings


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
    return _store(as_run(found, folder, overrides or {}))


def adopt(
    model: Callable[[], Any] | str,
    env: str,
    out: str | Path,
    *,
    overrides: Mapping[str, Any] | None = None,
) -> Run:
    """Turn your own model into the run `out`, for `evaluate`, `run_study`, `tune` and `diagnose`.

    `model` is a function, or its `module:name`, that gives a `FunctionModel` or any `WorldModel`.
    The run stores its name, and the weights of its PyTorch modules.
    """
    require_ours(Path(out), SETTINGS_FILE)
    changes = {**(overrides or {}), "agent.model": model}
    settings = resolve_settings("own", EnvSettings(id=env), "fast", 0, changes)
    origin = f"The model is your own, from {settings.agent.flat()['model']}."
    run = Run(RunFolder(out), settings.replace(origin=[origin]))
    with closing(run.make_env()) as probe:
        run.policy().act(probe.reset(seed=0)[0])
    return _store(run)


def _store(run: Run) -> Run:
    folder = run.folder
    run.agent.policy(run.planner)  # refuses a planner that the agent cannot use
    with claim(folder.path, SETTINGS_FILE):
        if folder.weights.exists() or folder.resume.exists():
            raise FolderError(f"{folder.path} already holds a run; name a new folder")
        folder.write_settings(run.settings)
        write_tensors(folder.weights, run.agent.network.state_dict())
    write_run_report(run, None)
    return run
