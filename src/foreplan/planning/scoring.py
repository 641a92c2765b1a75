"""Scoring action sequences by rolling them out in a world model."""

from dataclasses import dataclass

import torch
from torch import Tensor

from foreplan.core.protocols import PlanningModel, State, TwoPart, WorldModel
from foreplan.core.streams import Stream
from foreplan.planning.planners import Planner
from foreplan.planning.proposals import Proposal

_MOST_ROWS = 8192  # of one episode, in the model at once

_Rolled = tuple[State, Tensor, Tensor | None]  # the last state; rewards, continuations [time, row]


@dataclass(frozen=True)
class RolloutScore:
    """The imagined return of each candidate, from one state per episode."""

    model: PlanningModel
    state: State
    planner: Planner
    stream: Stream

    def __call__(self, actions: Tensor) -> Tensor:
        model, particles = self._draw_model(), self.planner.particles
        if actions.shape[1] <= _MOST_ROWS:
            return self._roll_out(model, actions)
        # In even blocks of whole candidates, so that memory does not grow with the population.
        candidates = -(-actions.shape[1] // particles)
        size = -(-candidates // -(-actions.shape[1] // _MOST_ROWS)) * particles
        return torch.cat([self._roll_out(model, block) for block in actions.split(size, 1)], 1)

    def _roll_out(self, model: PlanningModel, actions: Tensor) -> Tensor:
        episodes, count = actions.shape[:2]
        by_time = actions.flatten(0, 1).transpose(0, 1).contiguous()
        few = len(by_time) * episodes * count <= _MOST_ROWS
        if model.two_part is not None and few and not torch.compiler.is_compiling():
            state, rewards, continuations = self._judged_at_once(model.two_part, by_time, count)
        else:
            state, rewards, continuations = self._step_by_step(model.world, by_time, count)
        if model.terminal_value is not None:
            last = model.terminal_value(state, self._noise(count))
            rewards = torch.cat([rewards, last[None]])
        return _total(rewards, continuations, self.planner.discount).view(episodes, count)

    def _step_by_step(self, world: WorldModel, actions: Tensor, count: int) -> _Rolled:
        state, rewards, continuations = self._start(count), [], []
        for action in actions.unbind():
            state, reward, continuation = world.imagine(state, action, self._noise(count))
            rewards.append(reward)
            if continuation is not None:
                continuations.append(continuation)
        return state, torch.stack(rewards), torch.stack(continuations) if continuations else None

    def _judged_at_once(self, model: TwoPart, actions: Tensor, count: int) -> _Rolled:
        states, noises = [self._start(count)], []
        for action in actions.unbind():
            noises.append(self._noise(count))
            states.append(model.advance(states[-1], action, noises[-1]))
        # An observed state may have parts at its end that imagined ones lack.
        parts, (steps, rows) = [*map(torch.cat, zip(*states, strict=False))], actions.shape[:2]
        before, after = tuple(x[:-rows] for x in parts), tuple(x[rows:] for x in parts)
        reward, going_on = model.judge(before, actions.flatten(0, 1), torch.cat(noises), after)
        continuations = None if going_on is None else going_on.reshape(steps, rows)
        return states[-1], reward.reshape(steps, rows), continuations

    def prior_candidates(self, proposal: Proposal) -> Tensor | None:
        """The planner's share of candidates from the model's own policy."""
        if self.model.prior is None or not (count := self.planner.policy_candidates):
            return None
        state, actions = self._start(count), list[Tensor]()
        for _ in range(self.planner.horizon):
            if actions:
                state = self.model.world.imagine(state, actions[-1], self._noise(count)).state
            actions.append(proposal.admit(self.model.prior(state, self._noise(count))))
        return torch.stack(actions, 1).view(-1, count, len(actions), *actions[0].shape[1:])

    def _draw_model(self) -> PlanningModel:
        return self.model if self.model.per_rollout is None else self.model.per_rollout(self.stream)

    def _start(self, count: int) -> State:
        needed = self.state if self.model.forget is None else self.model.forget(self.state)
        state = tuple(part.repeat_interleave(count, 0) for part in needed)
        if self.planner.start == "per_candidate" and self.model.resample is not None:
            return self.model.resample(state, self._noise(count))
        return state

    def _noise(self, count: int) -> Tensor:
        size, scale = self.model.world.noise_size, self.planner.model_noise
        if scale == 0 or size == 0:
            return torch.zeros(len(self.state[0]) * count, size, device=self.state[0].device)
        noise = self.stream.normal(count, size).flatten(0, 1)
        return noise if scale == 1 else noise * scale


def _total(rewards: Tensor, continuations: Tensor | None, discount: float) -> Tensor:
    """Each reward counts by the chance of reaching its step. Always in float32."""
    gains = rewards.float()
    if discount < 1:
        gains = gains * discount ** torch.arange(len(gains), device=gains.device)[:, None]
    if continuations is not None:
        reached = torch.cat([torch.ones_like(continuations[:1]), continuations])
        reached = reached[: len(gains)].float().cumprod(0)
        # Not a plain product: what a model makes up after the end may be NaN.
        ended = (reached == 0).cumsum(0) > 0
        gains = torch.where(ended, 0, gains * reached)
    return gains.sum(0)
