"""The one search loop. It owns bounds, injected candidates, non-finite scores and the trace."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from foreplan.core.errors import ModelError, SettingsError
from foreplan.core.streams import Stream
from foreplan.planning.planners import Planner, SearchState, WarmStart
from foreplan.planning.proposals import Proposal

MOST_NUMBERS = 100_000_000  # in one iteration's candidates, which take about 3 GB

Score = Callable[[Tensor], Tensor]
"""Actions [episode, candidate, time, ...] to scores [episode, candidate]; higher is better."""

Iteration = Callable[[int, SearchState], tuple[SearchState, Tensor]]
"""An iteration's index and the state before it, to the state after it and its trace."""


class Refit(NamedTuple):
    """The trace of one iteration. Sizes are in units of half the action range."""

    elites: int  # those with a finite score
    spread: float  # the mean standard deviation after the refit
    mean_shift: float  # the root mean square of the mean's move
    action_size: float  # the mean distance of the new mean from the centre of the range
    clipped_share: float  # of the drawn numbers, those that fell outside the bounds
    best_score: float  # among this refit's elites
    model_steps: int  # candidates scored × particles × horizon


class SearchResult(NamedTuple):
    actions: Tensor  # [episode, time, ...]
    spread: Tensor  # [episode, time, size], the last refit's standard deviation
    warm: WarmStart
    trace: Tensor  # [episode, iteration, field of Refit]


def search(
    planner: Planner,
    proposal: Proposal,
    iteration: Iteration,
    stream: Stream,
    warm: WarmStart | None = None,
) -> SearchResult:
    """Search in all of the stream's episodes at once. `iteration` is `iterate`, or its twin."""
    if (numbers := planner.rows * planner.horizon * len(proposal.centre)) > MOST_NUMBERS:
        raise SettingsError(
            f"population × particles × horizon × action size is {numbers:,}, over the limit of "
            f"{MOST_NUMBERS:,}; lower one of the first three"
        )
    state, trace = planner.begin(proposal, stream.episodes, warm), []
    for index in range(planner.iterations):
        state, refit = iteration(index, state)
        trace.append(refit)
        leader, score = state.elites[:, 0], state.scores[:, :1, None]
        if index == 0:
            best, best_score = leader, score
        else:
            best, best_score = leader.where(score > best_score, best), score.maximum(best_score)
    plan = proposal.to_actions(proposal.confine(planner.choose(state, best, stream)))
    warm = WarmStart(state.belief.mean, state.elites)
    result = SearchResult(plan, state.belief.std, warm, torch.stack(trace, 1))
    # The only read from the device, once all is launched and the caller is about to wait anyway.
    if best_score.min().item() == -math.inf:
        raise ModelError(
            "no candidate had a finite score, so there is no plan; "
            "check the model or score function for NaN and infinity"
        )
    return result


def iterate(
    planner: Planner,
    proposal: Proposal,
    score: Score,
    stream: Stream,
    injected: Tensor | None,
    index: int,
    state: SearchState,
) -> tuple[SearchState, Tensor]:
    """Draw, score and refit. `injected` actions replace some of the draws."""
    drawn = planner.propose(state, index, proposal, stream)
    if injected is not None:
        drawn = torch.cat([proposal.from_actions(injected), drawn[:, injected.shape[1] :]], 1)
    candidates = proposal.confine(drawn)
    scores = _mean_score(score, proposal.to_actions(candidates), planner.particles)
    scores = scores.nan_to_num(nan=-math.inf, posinf=-math.inf, neginf=-math.inf)
    after = planner.refit(state, candidates, scores, proposal)
    return after, _trace(state, after, candidates != drawn, proposal, planner.particles)


def _mean_score(score: Score, actions: Tensor, particles: int) -> Tensor:
    """A candidate's particles are neighbouring rows."""
    if particles == 1:
        return score(actions)
    return score(actions.repeat_interleave(particles, 1)).view(len(actions), -1, particles).mean(2)


def _trace(
    before: SearchState, after: SearchState, clipped: Tensor, proposal: Proposal, particles: int
) -> Tensor:
    mean, std = after.belief
    moved, size = mean - before.belief.mean, mean - proposal.centre
    scaled = torch.stack([std, moved * moved / proposal.unit, size.abs()]) / proposal.unit
    spread, shift_squared, action_size = scaled.mean((2, 3))
    fields = (
        after.scores.isfinite().sum(1),
        spread,
        shift_squared.sqrt(),
        action_size,
        clipped.sum((1, 2, 3), dtype=torch.int32) / clipped[0].numel(),
        after.scores[:, 0],
        torch.full_like(spread, clipped.shape[1] * particles * clipped.shape[2]),
    )
    return torch.stack(fields, 1)


def refits(trace: Tensor) -> list[Refit]:
    """One episode's trace [iteration, field], with names."""
    return [Refit._make((int(row[0]), *row[1:-1], int(row[-1]))) for row in trace.tolist()]
