"""Standard normal noise, and its reshaping in time and in range."""

import math
from functools import lru_cache

import torch
from torch import Tensor

_ROOT_TWO = math.sqrt(2)


def colour(white: Tensor, exponent: float) -> Tensor:
    """Give [..., time, size] noise a power spectrum of 1 / f^exponent, at unit variance."""
    if exponent == 0:
        return white
    return (white.mT @ _colour_filter(white.shape[-2], exponent, white.device)).mT


@lru_cache(maxsize=64)
def _colour_filter(horizon: int, exponent: float, device: torch.device) -> Tensor:
    # One small product is several times faster than an FFT per candidate.
    frequency = torch.fft.rfftfreq(horizon, dtype=torch.float64).clamp(min=1 / horizon)
    amplitude = frequency ** (-exponent / 2)
    # As in iCEM, the two frequencies that have no imaginary part carry half the power.
    amplitude[0] /= _ROOT_TWO
    if horizon % 2 == 0:
        amplitude[-1] /= _ROOT_TWO
    spectra = torch.fft.rfft(torch.eye(horizon, dtype=torch.float64)) * amplitude
    matrix: Tensor = torch.fft.irfft(spectra, horizon)
    return (matrix / matrix.square().sum(0).sqrt()).to(device, torch.float32)


def to_uniform(normal: Tensor) -> Tensor:
    """Uniform in [-1, 1], in the same order, so the colour survives."""
    return torch.erf(normal / _ROOT_TWO)


def truncate(normal: Tensor) -> Tensor:
    """Distributed as if redrawn until within ±2."""
    return torch.erfinv(to_uniform(normal) * math.erf(2 / _ROOT_TWO)) * _ROOT_TWO
