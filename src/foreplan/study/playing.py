"""One job of a study: a batch of one arm's episodes, played by any worker to the same result."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from threading import get_ident
from typing import NamedTuple

import safetensors.torch

from foreplan.compute.hardware import one_thread, platform_name
from foreplan.core.episode import Episode
from foreplan.core.errors import ForeplanError
from foreplan.core.protocols import Policy
from foreplan.envs.batch import EpisodeError, GymBatch
from foreplan.runtime.run import Run
from foreplan.runtime.run_folder import RunFolder
from foreplan.runtime.run_settings import RunSettings
from foreplan.study.design import Arm
from foreplan.study.study_folder import Outcome

_LARGEST_KEPT = 20_000_000  # bytes of weights
_idle_envs: dict[int, tuple[object, GymBatch]] = {}  # by thread


class Parcel(NamedTuple):
    """A run, for a worker that may not see its folder."""

    settings: RunSettings
    weights: bytes


@dataclass(frozen=True)
class Job:
    key: str
    run_name: str
    arm: Arm
    seed: int
    episodes: tuple[int, ...]
    replay: bool = False

    def __str__(self) -> str:
        return f"arm {self.arm.name!r} of {self.run_name}, episodes {list(self.episodes)}"


class Played(NamedTuple):
    outcomes: dict[int, Outcome]
    failures: list[str]


def pack(run: Run) -> Parcel:
    tensors = {name: x.cpu().contiguous() for name, x in run.agent.network.state_dict().items()}
    return Parcel(run.settings, safetensors.torch.save(tensors))


def unpack(parcel: Parcel, arm: Arm) -> Run:
    run = Run(RunFolder(""), parcel.settings.revise({"compute.precision": arm.precision}))
    run.agent.network.load_state_dict(safetensors.torch.load(parcel.weights))
    return run


def _player(parcel: Parcel, arm: Arm, key: str) -> tuple[Run, Policy]:
    """`key` changes with the user's own code, which the parcel only names."""
    run = unpack(parcel, arm)
    return run, run.agent.policy(arm.planner)


_kept_player = lru_cache(16)(_player)  # an arm's jobs then compile its model once in each worker


@contextmanager
def _borrow_envs(run: Run) -> Iterator[GymBatch]:
    """Making environments can take as long as playing, so they are kept unless something fails."""
    made_for = run.settings.env, run.settings.observations, run.settings.actions
    if _idle_envs.get(get_ident(), [None])[0] != made_for:
        release()
    envs = _idle_envs.pop(get_ident())[1] if get_ident() in _idle_envs else run.make_envs()
    try:
        yield envs
    except BaseException:
        envs.close()
        raise
    _idle_envs[get_ident()] = made_for, envs


def release() -> None:
    """Close the environments that this thread has kept between jobs."""
    if (idle := _idle_envs.pop(get_ident(), None)) is not None:
        idle[1].close()


def play_job(job: Job, parcel: Parcel) -> Played:
    """A failure is reported beside the episodes that did finish."""
    played, wanted = Played({}, []), set(job.episodes)
    # Rounding depends on the thread count, which must not follow the number of workers.
    with one_thread():
        while wanted:
            try:
                make = _kept_player if len(parcel.weights) < _LARGEST_KEPT else _player
                run, policy = make(parcel, job.arm, job.key)
                with _borrow_envs(run) as envs:
                    asked = job.arm.planner, job.seed, frozenset(wanted)
                    for number, episode in run.play_with(policy, envs, *asked):
                        played.outcomes[number] = _outcome(episode)
                        wanted.remove(number)
            except EpisodeError as error:
                played.failures.append(f"arm {job.arm.name!r} of {job.run_name}, {error}")
                wanted.remove(error.episode)
            except ForeplanError as error:
                played.failures.append(f"{job}: {error}")
                break
    return played


def _outcome(episode: Episode) -> Outcome:
    trace = episode.notes["trace"].double().mean(0).tolist()
    return Outcome(
        seed=episode.seed,
        total_reward=episode.total_reward,
        decisions=episode.decisions,
        simulator_steps=episode.simulator_steps,
        trace=[[value if math.isfinite(value) else None for value in row] for row in trace],
        digest=episode.digest(),
        platform=platform_name(),
    )
