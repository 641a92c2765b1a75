"""Whole commands: a study on one worker and on two, `compare` on a large file, and refusals."""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RUN = Path(__file__).parents[1] / "checkpoints/planet-cartpole-swingup"
HEAD = f"runs = ['{RUN}']\nepisodes = 10\n[grid]\n"
STUDY = HEAD + 'population = [30, 100]\nelites = ["count:6", "ratio:0.1"]\n'
BAD_GRIDS = {
    "a typo": "populaton = [10]",
    "an impossible elite count": 'population = [10, 20]\nelites = ["count:15"]',
    "a billion arms": "\n".join(
        f"{key} = {list(range(1, 1001))}" for key in ("population", "horizon", "iterations")
    ),
}

# The command line, with a clock around every decision and environment step.
CLOCKED = """
import atexit, time
from foreplan.cli.app import main
from foreplan.runtime.rollout import Rollout
step, playing = Rollout.step, []
def clocked(rollout):
    began = time.perf_counter()
    ended = step(rollout)
    playing.append(time.perf_counter() - began)
    return ended
Rollout.step = clocked
atexit.register(lambda: print(sum(playing)))
main()
"""


def command(*arguments: object, status: int = 0, clocked: bool = False) -> tuple[float, float, str]:
    """Seconds, peak megabytes and standard output."""
    program = ["-c", CLOCKED] if clocked else ["-m", "foreplan"]
    began = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *program, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    ) as process:
        output = process.stdout.read()
        _, ending, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(ending) == status, arguments
    return time.perf_counter() - began, usage.ru_maxrss / 1024, output


def time_study(folder: Path) -> None:
    (spec := folder / "study.toml").write_text(STUDY)
    print(command("study", spec, "--dry-run", "--workers", 1)[2].splitlines()[-2])
    one, _, output = command("study", spec, "--out", folder / "1", "--workers", 1, clocked=True)
    two, _, _ = command("study", spec, "--out", folder / "2", "--workers", 2)
    rest = one - float(output.splitlines()[-1])
    same = (folder / "1/episodes.csv").read_bytes() == (folder / "2/episodes.csv").read_bytes()
    print(f"One worker {one:.1f} s, two {two:.1f} s: {one / two:.2f}x; identical rows: {same}")
    print(f"All but playing: {rest:.1f} s, {rest / one:.1%}")
    again, _, _ = command("study", spec, "--out", folder / "1", "--workers", 1)
    print(f"Of that, start-up and the report (a rerun with nothing to play): {again:.1f} s")


def time_compare(folder: Path) -> None:
    source = random.Random(0)
    rows = (f"arm{a},{k},{source.gauss(a, 100):.3f}\n" for a in range(50) for k in range(2000))
    (path := folder / "results.csv").write_text("arm,episode,return\n" + "".join(rows))
    for name, options in (("alone", []), ("with its report", ["--out", folder / "comparison"])):
        seconds, megabytes, _ = command("compare", path, "--baseline", "arm0", *options)
        print(f"compare, 100,000 rows in 50 arms, {name}: {seconds:.1f} s, {megabytes:.0f} MB")


def time_refusals(folder: Path) -> None:
    for name, grid in BAD_GRIDS.items():
        (spec := folder / "bad.toml").write_text(HEAD + grid)
        seconds, _, _ = command("study", spec, "--out", folder / "refused", status=2)
        print(f"Refusing {name}: {seconds:.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for benchmark in (time_refusals, time_compare, time_study):
            benchmark(Path(scratch))
