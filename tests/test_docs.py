"""The docs' examples run, and their tables name every setting."""

import re
import tomllib
from pathlib import Path

import pytest

import foreplan as fp
from foreplan.agents.planet.config import PlaNetSettings
from foreplan.compute.hardware import ComputeSettings
from foreplan.envs.make import EnvSettings
from foreplan.planning.presets import PRESETS, planner_keys
from foreplan.runtime.run_settings import TrainSettings

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert found
    return found


@pytest.mark.parametrize("page", ["README.md", "docs/planners.md"])
def test_python_examples_run(page, capsys):
    for block in blocks(page, "python"):
        exec(block, {})
        assert capsys.readouterr().out


def test_the_example_study_resolves(line_run):
    [text] = blocks("docs/studies.md", "toml")
    forecast = fp.plan_study({**tomllib.loads(text), "runs": [line_run.path]})
    assert (len(forecast.arms), len(forecast.hypotheses)) == (5, 1)


def test_every_setting_has_a_row():
    sections = {"env": EnvSettings, "train": TrainSettings, "compute": ComputeSettings}
    expected = {
        "planners.md": (planner_keys() - {"algorithm", "preset"}) | PRESETS.keys(),
        "planet.md": set(PlaNetSettings.model_fields),
        "runs.md": {
            f"{name}.{key}" for name, kind in sections.items() for key in kind.model_fields
        },
    }
    for page, names in expected.items():
        rows = re.findall(r"^\| `(.+?)` \|", (ROOT / "docs" / page).read_text(), re.MULTILINE)
        assert names - set(rows) - {"env.id"} == set(), page
