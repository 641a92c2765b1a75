"""The examples run from an empty folder, and do what they say."""

import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def output_of(name, folder):
    options = {"cwd": folder, "check": True, "stdout": subprocess.PIPE, "text": True}
    return subprocess.run([sys.executable, EXAMPLES / name], **options).stdout


@pytest.mark.parametrize("name", ["own_environment.py", "own_logs.py"])
def test_the_learned_controller_holds_the_level(name, tmp_path):
    assert float(output_of(name, tmp_path).split()[-1]) == pytest.approx(1, abs=0.15)


def test_a_model_that_forgets_the_outflow_is_blamed(tmp_path):
    assert output_of("own_model.py", tmp_path).startswith("The model limits the return")
