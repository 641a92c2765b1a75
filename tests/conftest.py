import os
from pathlib import Path

import pytest
import torch
from helpers import train_run
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")

# Tests run side by side, and the processes that they start need the toy environments.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["PYTHONPATH"] = str(Path(__file__).parent)
os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")  # most tests compare results bit for bit


@pytest.fixture(scope="session")
def line_run(tmp_path_factory):
    """Shared by many tests: copy it before changing it."""
    return train_run("Line", tmp_path_factory.mktemp("line") / "run")
