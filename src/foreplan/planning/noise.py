"""Standard normal noise, and its reshaping in time and in range."""

import math

import torch
from torch import Tensor

_ROOT_TWO = math.sqrt(2)
# Not `functools.cache`, which the compiler would look through, to make a filter at every call.
_filters: dict[tuple[int, float, str], Tensor] = {}


def colour(white: Tensor, exponent: float) -> Tensor:
    """Give [..., time, size] noise a power spectrum of 1 / f^exponent, at unit variance."""
    if exponent == 0:
        return white
    if (key := (white.shape[-2], exponent, white.device.type)) not in _filters:
        _filters[key] = _colour_filter(*key[:2], white.device)
    return (white.mT @ _filters[key]).mT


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
