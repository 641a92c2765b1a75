"""Draws docs/images/sampling.png from the result rows beside this file."""

import csv
from pathlib import Path

import numpy as np

from foreplan.report.figures import encode, house_style, log_axis, new_figure
from foreplan.study.statistics import mean_interval

HERE = Path(__file__).parent
TITLES = {
    "planet-walker-walk": "PlaNet, walker",
    "planet-cheetah-run": "PlaNet, cheetah",
    "planet-cartpole-swingup": "PlaNet, cartpole",
    "pets-cartpole": "PETS, cartpole",
    "tdmpc2-walker-walk": "TD-MPC2, walker",
}
POPULATIONS = 100, 500, 4000
RULES = {"count": ("10 elites", "o-", 0.96), "ratio": ("10% elites", "s--", 1.04)}


def draw(axes, rows: list[dict[str, str]]) -> None:
    for rule, (label, form, nudge) in RULES.items():
        own = [row for row in rows if row["elite_rule"] == rule]
        sizes = sorted({int(row["population"]) for row in own})
        returns = [[float(r["return"]) for r in own if r["population"] == str(n)] for n in sizes]
        means = np.mean(returns, 1)
        reaches = [mean_interval(each)[1] for each in returns] - means
        places = np.multiply(sizes, nudge)
        axes.errorbar(places, means, reaches, fmt=form, label=label, capsize=2, markersize=4)
    log_axis(axes, "", set(POPULATIONS))


with house_style():
    played = {name: title for name, title in TITLES.items() if (HERE / f"{name}.csv").exists()}
    figure = new_figure(width=2.2 * len(played), height=4.2)
    panels = figure.subplots(2, len(played), sharey="col", sharex=True)
    for column, (name, title) in zip(panels.T, played.items(), strict=True):
        rows = list(csv.DictReader((HERE / f"{name}.csv").read_text().splitlines()))
        for axes, iterations in zip(column, "13", strict=True):
            draw(axes, [row for row in rows if row["iterations"] == iterations])
        column[0].set_title(title)
        column[1].set_xlabel("candidates")
    panels[0, 0].set_ylabel("return, 1 iteration")
    panels[1, 0].set_ylabel("return, 3 iterations")
    panels[0, 0].legend(loc="upper left")
    (HERE.parent / "docs/images/sampling.png").write_bytes(encode(figure, "png"))
