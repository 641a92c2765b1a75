"""SimPLe's schedule: collect, fit the video model, run PPO on real steps and in the model."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from foreplan.agents.simple import ppo
from foreplan.agents.simple.blocks import choose
from foreplan.agents.simple.model import Network
from foreplan.agents.simple.video_loss import StepLoss, window_losses
from foreplan.compute.hardware import Compute
from foreplan.core.protocols import Policy
from foreplan.data.store import EpisodeStore, Windows
from foreplan.nn.optimiser import Optimiser
from foreplan.planning.planners import Planner
from foreplan.runtime.agent import Collect, Learn, Phase
from foreplan.runtime.learners import Resumable

_FRAMES_FOR_SCALES = 256
_RATE_WARM_UP = 0.05  # as a share of `warm_up_updates`


class SimPLeLearner(Resumable):
    def __init__(
        self, network: Network, compute: Compute, explore: Callable[[Planner], Policy]
    ) -> None:
        settings = self._settings = network.settings
        self._network, self._compute, self._explore = network, compute, explore
        self._optimisers = {
            "video": Optimiser(
                network.video, 1e-8, 1.0, kind=settings.optimiser, dtype=compute.dtype
            ),
            "policy": Optimiser(network.policy, 1e-6, 0.5, betas=(0.85, 0.997)),
        }
        fits = settings.model_updates * settings.predicted_frames
        dreams = settings.dream_updates * settings.rollout_steps * settings.rounds
        self._step_loss = compute.repeated(StepLoss(settings, network.video), fits)
        self._imagine = compute.repeated(network.video, dreams)
        self._act = compute.repeated(network.policy, dreams)
        self._judge = compute.repeated(network.policy, dreams)  # on minibatches, with gradients
        super().__init__(network, self._optimisers)
        self.rounds, self._history = settings.rounds, settings.frames - 1

    def phases(self, round_index: int, planner: Planner) -> Sequence[Phase]:
        settings = self._settings
        factor = dict(enumerate(settings.dream_factors)).get(round_index, 1)
        fits = settings.model_refit_updates if round_index else settings.model_updates
        share = min(round_index / max(settings.rounds - 1, 1), 1)
        pace = 1 + (settings.final_learning_rate_factor - 1) * share
        policy = partial(self._explore, planner)
        return (
            Collect(settings.episodes_per_round, policy, settings.decisions_per_round),
            Learn(fits if factor and settings.model_updates else 0, partial(self._fit, pace)),
            Learn(settings.real_updates, partial(self._learn_from_real_steps, pace)),
            Learn(settings.dream_updates * factor, partial(self._learn_in_dream, pace)),
        )

    def _sample(
        self, store: EpisodeStore, count: int, steps: int, source: torch.Generator, latest: int
    ) -> Windows:
        self._set_scales(store, source)
        windows = store.sample(count, steps, source, history=self._history, latest=latest)
        return windows.to(self._compute.device)

    def _set_scales(self, store: EpisodeStore, source: torch.Generator) -> None:
        network = self._network
        if not network.policy.frames.scale.count:
            images = store.sample(_FRAMES_FOR_SCALES, 0, source).observations["image"][0]
            for frames in (network.policy.frames, network.video.frames):
                frames.scale.absorb(frames.from_images(images.to(self._compute.device)).flatten())

    def _fit(self, pace: float, store: EpisodeStore, source: torch.Generator) -> dict[str, Tensor]:
        settings, optimiser = self._settings, self._optimisers["video"]
        self._set_scales(store, source)
        count, steps = settings.batch_size, settings.predicted_frames
        rewarded = int(settings.rewarded_share * count)
        drawn = store.sample_rewarded(count, rewarded, steps, source, self._history)
        windows, weights = drawn[0].to(self._compute.device), drawn[1].to(self._compute.device)
        with self._compute.training():
            model, updates = self._network.video, optimiser.steps
            terms = window_losses(
                settings, model, self._step_loss, windows, weights, updates, source
            )
        warmth = min((updates + 1) / (_RATE_WARM_UP * settings.warm_up_updates), 1)
        optimiser.step(terms.pop("total"), settings.learning_rate * pace * warmth)
        return {name: term.detach() for name, term in terms.items()}

    def _learn_from_real_steps(
        self, pace: float, store: EpisodeStore, source: torch.Generator
    ) -> dict[str, Tensor]:
        settings, network = self._settings, self._network
        count, steps = settings.real_windows, settings.real_window_steps
        windows = self._sample(store, count, steps, source, settings.decisions_per_round)
        frames = network.policy.frames
        stacks = frames.stacks(frames.from_images(windows.observations["image"]))
        with torch.no_grad(), self._compute.training():
            logits, values = map(torch.stack, zip(*map(network.policy, stacks), strict=True))
        rollouts = ppo.Rollouts(
            stacks,
            logits,
            values,
            windows.actions - network.actions.start,
            windows.rewards.sign(),
            (~windows.terminated).float(),
            windows.valid[1:].float(),
        )
        terms = self._improve(network.policy, rollouts, pace, source)
        return {f"real {name}": term for name, term in terms.items()}

    def _learn_in_dream(
        self, pace: float, store: EpisodeStore, source: torch.Generator
    ) -> dict[str, Tensor]:
        settings, frames = self._settings, self._network.video.frames
        windows = self._sample(store, settings.rollouts, 0, source, settings.start_decisions)
        [stack] = frames.stacks(frames.from_images(windows.observations["image"]))
        with torch.no_grad(), self._compute.training():
            rollouts = self._dream(stack, source)
        reward = (rollouts.rewards * rollouts.weights).sum(0).mean()
        return {**self._improve(self._judge, rollouts, pace, source), "rollout return": reward}

    def _dream(self, stack: Tensor, source: torch.Generator) -> ppo.Rollouts:
        network, seen, steps = self._network, [(stack, *self._act(stack))], []

        def normal(size: int) -> Tensor:
            return torch.randn(len(stack), size, generator=source, device=source.device)

        alive = torch.ones_like(seen[0][2])
        for _ in range(self._settings.rollout_steps):
            choice = choose(seen[-1][1], normal(network.actions.size))
            action, noise = choice + network.actions.start, normal(network.noise_size)
            stack, reward, continuation = self._imagine(stack, action, noise)
            continuation = torch.ones_like(alive) if continuation is None else continuation
            steps.append((choice, reward, continuation, alive))
            seen.append((stack, *self._act(stack)))
            alive = alive * continuation
        columns = *zip(*seen, strict=True), *zip(*steps, strict=True)
        return ppo.Rollouts(*map(torch.stack, columns))

    def _improve(
        self,
        policy: Callable[..., Any],
        rollouts: ppo.Rollouts,
        pace: float,
        source: torch.Generator,
    ) -> dict[str, Tensor]:
        """PPO's epochs. Gives the last minibatch's terms."""
        settings, samples = self._settings, ppo.samples(self._settings, rollouts)
        count = len(samples.choices)
        size = min(settings.minibatch_size, count)
        for _ in range(settings.epochs):
            order = torch.randperm(count, generator=source, device=source.device)
            for rows in order[: count - count % size].split(size):
                batch = ppo.Samples(*(part.index_select(0, rows) for part in samples))
                with self._compute.training():
                    terms = ppo.losses(settings, policy, batch)
                rate = settings.policy_learning_rate * pace
                self._optimisers["policy"].step(terms.pop("total"), rate)
        return {name: term.detach() for name, term in terms.items()}
