"""Diagnosing a run."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foreplan.core.errors import FolderError
from foreplan.core.files import claim, read_versioned, write_versioned
from foreplan.diagnosis.conclusion import Conclusion, conclude
from foreplan.diagnosis.examining import Case, examine, large_search, size_up
from foreplan.diagnosis.records import FORMAT_VERSION, RECORD_FILE, Evidence, Question, Record
from foreplan.jobs.requests import folder_for, require_range, require_same, require_search
from foreplan.planning.presets import revise
from foreplan.report.diagnosis_report import write_diagnosis_report
from foreplan.runtime.executors import Executor
from foreplan.runtime.parcels import pack
from foreplan.runtime.run import Run, as_run
from foreplan.study.design import resolve_arm, subjects_of

MOST_EPISODES = 1000


@dataclass(frozen=True)
class Diagnosis(Conclusion):
    report: Path


def diagnose(
    run: Run | str | Path,
    out: str | Path | None = None,
    *,
    episodes: int = 10,
    seed: int = 0,
    minutes: float = 6,
    stretch: int | None = None,
    large: Mapping[str, Any] | None = None,
    workers: int = 1,
    watch: Callable[[float], None] = lambda share_done: None,
) -> Diagnosis:
    """Whether the model or the planner limits the return. The same call again resumes.

    `minutes` sets how many decisions are planned in the simulator, unless `stretch` names them.
    `large` changes settings of the large search, as {"horizon": 30}.
    """
    require_range("episodes", episodes, 2, MOST_EPISODES)
    require_range("minutes", minutes, 0.01, 100_000)
    require_range("stretch", stretch, 1, 1_000_000)
    executor, run = Executor(workers), as_run(run)
    require_search(run, "there is no search to diagnose")
    [subject], present = subjects_of([run]), resolve_arm("present", {}, {}, [run])
    larger = revise(large_search(run, run.planner), large or {})
    run.agent.policy(larger)  # refuses a planner that the agent cannot use
    sizes = {"episodes": episodes, "stretch": stretch, "minutes": None if stretch else minutes}
    question = Question(run=subject, present=present, large=larger, seed=seed, **sizes)
    folder = folder_for(run, out, "diagnosis", question.flat())
    with claim(folder, RECORD_FILE):
        if (folder / RECORD_FILE).exists():
            record = _read_record(folder)
            require_same(folder, record.question, question)
        else:
            cores = min(workers, episodes)
            record = size_up(run, question, 60 * minutes * cores)
            write_versioned(folder / RECORD_FILE, FORMAT_VERSION, record)
        parcel = pack(run)
        cases = [Case(record, n) for n in range(episodes) if not _evidence(folder, n).exists()]
        with closing(executor.map(examine, [(case, parcel) for case in cases])) as results:
            for done, (case, evidence) in enumerate(results, 1):
                write_versioned(_evidence(folder, case.episode), FORMAT_VERSION, evidence)
                watch(done / len(cases))
        return write_up(folder)


def write_up(folder: Path) -> Diagnosis:
    record = _read_record(folder)
    paths = [_evidence(folder, n) for n in range(record.question.episodes)]
    if not all(path.exists() for path in paths):
        raise FolderError(f"the diagnosis in {folder} is not finished; repeat its command")
    found = conclude(record, [read_versioned(path, FORMAT_VERSION, Evidence) for path in paths])
    return Diagnosis(**vars(found), report=write_diagnosis_report(folder, record, found))


def _read_record(folder: Path) -> Record:
    return read_versioned(folder / RECORD_FILE, FORMAT_VERSION, Record)


def _evidence(folder: Path, episode: int) -> Path:
    return folder / "episodes" / f"{episode:06d}.json"
