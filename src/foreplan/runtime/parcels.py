"""Bringing a run to a worker, and keeping its environments there between jobs."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import NamedTuple

import safetensors.torch

from foreplan.envs.batch import GymBatch
from foreplan.runtime.run import Run
from foreplan.runtime.run_folder import RunFolder
from foreplan.runtime.run_settings import RunSettings

_idle_envs: dict[int, tuple[object, GymBatch]] = {}  # by thread


class Parcel(NamedTuple):
    """A run, for a worker that may not see its folder."""

    settings: RunSettings
    weights: bytes


def pack(run: Run) -> Parcel:
    tensors = {name: x.cpu().contiguous() for name, x in run.agent.network.state_dict().items()}
    return Parcel(run.settings, safetensors.torch.save(tensors))


def unpack(parcel: Parcel, precision: str) -> Run:
    run = Run(RunFolder(""), parcel.settings.revise({"compute.precision": precision}))
    run.agent.network.load_state_dict(safetensors.torch.load(parcel.weights))
    return run


@contextmanager
def borrow_envs(run: Run) -> Iterator[GymBatch]:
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
