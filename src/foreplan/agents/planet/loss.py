"""PlaNet's loss on a batch of windows. Everything is [time, batch, ...]."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from foreplan.agents.planet.config import PlaNetSettings
from foreplan.agents.planet.model import RSSM, features
from foreplan.data.store import Windows
from foreplan.nn.gaussian import Gaussian


class Trajectory(NamedTuple):
    belief: Tensor
    latent: Tensor
    posterior: Gaussian  # for the steps that had an observation


def losses(
    model: RSSM, settings: PlaNetSettings, windows: Windows, source: torch.Generator, can_end: bool
) -> dict[str, Tensor]:
    """The terms of the loss, and their weighted `total`."""
    dynamics, valid = model.dynamics, windows.valid
    steps, batch = valid.shape
    # A window of short episodes keeps the same share of observed steps.
    observed = steps - settings.imagined_steps * steps // settings.window

    frames = {key: value.flatten(0, 1) for key, value in windows.observations.items()}
    targets = model.senses.prepare(frames, source)
    evidence = model.read({key: value[: observed * batch] for key, value in targets.items()})
    # The action that led to each observation; none is known for the first.
    actions = F.pad(dynamics.action_features(windows.actions), (0, 0, 0, 0, 1, 0))
    noise = _normal((steps, batch, model.latent_size), source)
    path = unroll(model, evidence.view(observed, batch, -1), actions, noise)
    state = features(path.belief, path.latent)

    terms = {}
    for key, sense in model.senses.by_key.items():
        errors = _SquaredErrors.apply(sense.decode(state.flatten(0, 1)), targets[key])
        size = targets[key].shape[1] if settings.observation_loss == "mean" else 1
        terms[key] = _mean(errors.view(steps, batch), valid) / (2 * size)
    total = settings.observation_weight * sum(terms.values())

    rewards = dynamics.reward_scale(windows.rewards[..., None])
    reward_errors = (dynamics.reward_head(state[1:]) - rewards)[..., 0]
    terms["reward"] = _mean(reward_errors.square() / 2, valid[1:])
    total = total + settings.reward_weight * terms["reward"]

    kl = path.posterior.kl(dynamics.prior(path.belief[:observed]))
    terms["kl"] = _mean(kl, valid[:observed])
    total = total + settings.kl_weight * _mean(kl.clamp(min=settings.free_nats), valid[:observed])

    if can_end:
        logits, ended = dynamics.continuation_head(state[1:])[..., 0], windows.terminated.float()
        surprise = F.binary_cross_entropy_with_logits(-logits.float(), ended, reduction="none")
        terms["continuation"] = _mean(surprise, valid[1:])
        total = total + settings.continuation_weight * terms["continuation"]

    if min(settings.overshooting_distance, observed - 1) >= 2:
        terms["overshooting"] = _overshooting(model, settings, path, actions, valid, source)
        total = total + settings.overshooting_weight * terms["overshooting"]
    return {**terms, "total": total}


def unroll(model: RSSM, evidence: Tensor, actions: Tensor, noise: Tensor) -> Trajectory:
    """Follow the posterior while there is evidence, and the prior after that."""
    belief, latent = model.initial(actions.shape[1])
    states, posteriors, remaining = [], [], list(evidence.unbind())
    for action, draw in zip(actions, noise, strict=True):
        belief = model.dynamics.advance(belief, latent, action)
        if remaining:
            posteriors.append(model.posterior(belief, remaining.pop(0)))
            latent = posteriors[-1].sample(draw)
        else:
            latent = model.dynamics.prior(belief).sample(draw)
        states.append((belief, latent))
    beliefs, latents = map(torch.stack, zip(*states, strict=True))
    return Trajectory(beliefs, latents, Gaussian(*map(torch.stack, zip(*posteriors, strict=True))))


def _overshooting(
    model: RSSM,
    settings: PlaNetSettings,
    path: Trajectory,
    actions: Tensor,
    valid: Tensor,
    source: torch.Generator,
) -> Tensor:
    """KL(posterior at t ‖ the prior rolled on from t − d), averaged over d from 2 up."""
    mean, std = path.posterior.detach()
    observed = len(mean)
    belief, latent, penalties = path.belief[:observed], path.latent[:observed], []
    for distance in range(1, min(settings.overshooting_distance, observed - 1) + 1):
        reached = slice(distance, observed)
        belief = model.dynamics.advance(belief[:-1], latent[:-1], actions[reached])
        prior = model.dynamics.prior(belief)
        latent = prior.sample(_normal(prior.mean.shape, source))
        if distance >= 2:
            kl = Gaussian(mean[reached], std[reached]).kl(prior)
            penalties.append(_mean((kl - settings.free_nats).clamp(min=0), valid[reached]))
    return torch.stack(penalties).mean()


class _SquaredErrors(torch.autograd.Function):
    """Σ (predicted − target)² for each row, in half of autograd's passes over the pixels."""

    @staticmethod
    def forward(context: Any, predicted: Tensor, target: Tensor) -> Tensor:
        context.errors = predicted - target
        norms: Tensor = torch.linalg.vector_norm(context.errors, dim=1)
        return norms.square()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return context.errors * (2 * gradients[0][:, None]), None


def _mean(values: Tensor, valid: Tensor) -> Tensor:
    return torch.where(valid, values, 0).sum() / valid.sum().clamp(min=1)


def _normal(shape: tuple[int, ...], source: torch.Generator) -> Tensor:
    return torch.randn(shape, generator=source, device=source.device)
