"""Memory over 100,000 decisions, and with a million pixel steps stored. Needs 13 GB of disk."""

import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import foreplan as fp
from foreplan.core.episode import Episode
from foreplan.core.streams import generator
from foreplan.data.episode_files import write_episode
from foreplan.data.store import EpisodeStore

RUN = Path(__file__).parents[1] / "checkpoints/pets-cartpole"


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def decide_for_long() -> None:
    run = fp.load(RUN, {"planner.horizon": 3})
    policy, times = run.policy(), np.ones((100, 1000))
    policy.warm_up()
    for block in range(100):
        for decision in range(1000):
            began = time.perf_counter()
            policy.act(np.zeros(4))
            times[block, decision] = time.perf_counter() - began
        if block in (0, 99):
            median, p99 = np.percentile(times[block], [50, 99]) * 1000
            print(
                f"After {1000 * (block + 1):,} decisions: peak {peak_megabytes():.1f} MB, "
                f"{median:.2f} ms a decision (p99 {p99:.2f} ms)"
            )


def store_a_million(folder: Path) -> None:
    store = EpisodeStore()
    for number in range(1000):
        frames = torch.full((1001, 64, 64, 3), number % 256, dtype=torch.uint8)
        episode = Episode({"image": frames}, torch.rand(1000, 6), torch.rand(1000), False, 1000, 0)
        write_episode(file := folder / f"{number}.safetensors", episode)
        store.extend([episode], [file])
    began = time.perf_counter()
    for draw in range(300):
        store.sample(50, 49, generator(draw))
    each = (time.perf_counter() - began) / 300 * 1000
    print(f"1,000,000 steps of 64 × 64: peak {peak_megabytes():.0f} MB, {each:.0f} ms for 50 × 50")


if __name__ == "__main__":
    decide_for_long()
    with tempfile.TemporaryDirectory() as scratch:
        store_a_million(Path(scratch))
