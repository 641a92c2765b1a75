"""The training loop with no simulator: learn from logs, and keep the weights that predict best."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from random import Random
from typing import NamedTuple

from foreplan.core.episode import Episode
from foreplan.core.errors import DataError, SettingsError
from foreplan.envs.batch import GymBatch
from foreplan.runtime.agent import Audition, Learn
from foreplan.runtime.open_loop import Curves, curves, open_loop_errors, vector_units, watch
from foreplan.runtime.run import Run
from foreplan.runtime.training import Budget, Status, Trainer

FEWEST_STEPS = 30
_HELD_OUT_SHARE = 0.1  # to choose the weights, and as much again to report their error
_ENOUGH_EPISODES = 10
_PIECE, _MOST_PIECES = 200, 20
_LEAST_REACH = 10


class Split(NamedTuple):
    training: list[Episode]
    validation: list[Episode]
    test: list[Episode]


def split(episodes: Sequence[Episode], seed: int) -> Split:
    """Whole episodes are held out where there are many, and else the end of each."""
    if (steps := sum(episode.decisions for episode in episodes)) < FEWEST_STEPS:
        raise DataError(f"the logs hold {steps} steps, and a fit needs at least {FEWEST_STEPS}")
    parts = Split([], [], [])
    if len(episodes) >= _ENOUGH_EPISODES:
        held = round(_HELD_OUT_SHARE * len(episodes))
        drawn = Random(seed).sample(range(len(episodes)), 2 * held)
        part_of = {number: 1 + place % 2 for place, number in enumerate(drawn)}
        for number, episode in enumerate(episodes):
            parts[part_of.get(number, 0)].append(episode)
        return parts
    for episode in episodes:
        end = episode.decisions
        held = math.ceil(_HELD_OUT_SHARE * end) if end > 2 else 0
        # A true end stays in training, since it may be the only example of one.
        cuts = [(0, end - 2 * held), (end - 2 * held, end - held), (end - held, end)]
        if episode.terminated:
            cuts = [(2 * held, end), (held, 2 * held), (0, held)]
        for part, (first, stop) in zip(parts, cuts, strict=True):
            part += [episode.part(first, stop)] if stop > first else []
    return parts


class Fitter(Trainer):
    """An agent with a value function keeps its last weights, since values take long to settle."""

    def __init__(
        self, run: Run, budget: Budget, watch: Callable[[Status], None], logs: Split
    ) -> None:
        super().__init__(run, budget, watch, logs.training)
        if any(isinstance(phase, Audition) for phase in self._learner.phases(0, run.planner)):
            raise SettingsError("a fit plays no real episodes; set agent.fitness=dream")
        self._logs, self._units = logs, vector_units(logs.training)
        self._rounds = run.settings.train.fit_rounds
        self._keeps_last = run.agent.planning_model(run.planner).terminal_value is not None

    def train(self) -> None:
        super().train()
        if not self._scores():  # the time ran out within the first round
            self._validate()
            self._save()

    def _wants_round(self) -> bool:
        scores, patience = self._scores(), self._settings.train.fit_patience
        stalled = len(scores) > patience and min(scores[-patience:]) >= min(scores[:-patience])
        return super()._wants_round() and (self._keeps_last or not stalled)

    def _do_round(self, envs: GymBatch) -> None:
        progress = self._progress
        phases = self._learner.phases(progress.round, self._settings.planner)
        first, *others = (phase for phase in phases if isinstance(phase, Learn))
        main = replace(first, updates=self._settings.train.fit_updates)
        for phase in [main, *others][progress.phase :]:
            self._learn(phase)
            progress.phase += 1
        self._validate()
        self._end_round()

    def _validate(self) -> None:
        # Each kind of prediction counts by its error relative to "nothing changes".
        sums = [
            [sum(error**2 for error in own[name]) for name in ("model", "unchanged")]
            for own in self._errors(self._logs.validation).values()
        ]
        score = sum(model / unchanged for model, unchanged in sums if unchanged)
        if self._keeps_last or score < min(self._scores(), default=math.inf):
            self._run.save_weights()
            self._log("validate", score=score, held_out=self._errors(self._logs.test))
        else:
            self._log("validate", score=score)

    def _errors(self, episodes: Sequence[Episode]) -> Curves:
        world, device = self._run.agent.world, self._run.compute.device
        reach = max(self._settings.planner.horizon, _LEAST_REACH)
        places = [(each, first) for each in episodes for first in range(0, each.decisions, _PIECE)]
        pieces = [
            each.part(first, min(first + _PIECE, each.decisions))
            for each, first in places[:: math.ceil(len(places) / _MOST_PIECES)]
        ]
        return curves(
            [
                open_loop_errors(world, p, watch(world, p, device), reach, self._units)
                for p in pieces
            ]
        )

    def _scores(self) -> list[float]:
        return [row["score"] for row in self._metrics if row["phase"] == "validate"]

    def _save_weights(self) -> None:
        if not self._folder.weights.exists():
            self._run.save_weights()
