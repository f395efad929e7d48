"""Gaussians as vectors: the log-Euclidean embedding that GOG applies to patches and to strips."""

import math
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

#: Small matrices multiply half again as fast if their side is a multiple of the first number.
#: Below the second, padding costs more than it saves.
VECTOR_WIDTH, LEAST_PADDED = 8, 32


def log_gaussian(mean: Tensor, covariance: Tensor, squarings: int) -> Tensor:
    """log of [[Σ + μμ', μ], [μ', 1]] scaled to determinant 1: (..., p + 1, p + 1)."""
    p = mean.shape[-1]
    lifted = torch.cat([mean, torch.ones_like(mean[..., :1])], -1)
    matrix = lifted[..., :, None] * lifted[..., None, :]
    matrix[..., :p, :p] += covariance
    return traceless_log(matrix.flatten(0, -3), squarings).reshape_as(matrix)


def traceless_log(matrices: Tensor, squarings: int) -> Tensor:
    """The logarithm of positive definite matrices (B, p, p), less its mean eigenvalue.

    For x in (0, 1], log x is very nearly c − ln 2 · Σ_k (1 − x)^(2^k), so repeated squaring gives
    the logarithm by matrix products alone. Many small eigendecompositions are several times slower
    on a CPU and do not batch on a GPU. Eigenvalues down to 2^(3 − squarings) of the matrix's norm
    are exact to about 1e-4; smaller ones level off.
    """
    power = matrices / -matrices.flatten(1).norm(dim=1)[:, None, None]
    power.diagonal(0, 1, 2).add_(1)
    side = power.shape[1]
    if side >= LEAST_PADDED:
        power = F.pad(power, (0, -side % VECTOR_WIDTH) * 2)
    first, *weights = _series(squarings)
    total, spare = power * first, torch.empty_like(power)
    for weight in weights:
        power, spare = torch.bmm(power, power, out=spare), power
        total.add_(power, alpha=weight)
    total = total[:, :side, :side]
    diagonal = total.diagonal(0, 1, 2)
    diagonal -= diagonal.mean(1, keepdim=True)
    return total


@cache
def _series(squarings: int) -> list[float]:
    """The weights of (1 − x)^(2^k). They tend to −ln 2; the first few are fitted to log x."""
    free = 6
    x = np.concatenate([np.geomspace(2.0 ** (4 - squarings), 1, 500), np.linspace(0.01, 1, 500)])
    powers = (1 - x[:, None]) ** (2.0 ** np.arange(squarings + 1))
    target = np.log(x) + math.log(2) * powers[:, free:].sum(1)
    fitted = np.linalg.lstsq(np.c_[powers[:, :free], np.ones_like(x)], target, rcond=None)[0]
    return [*fitted[:free].tolist(), *[-math.log(2)] * (squarings + 1 - free)]


def upper_triangle(matrices: Tensor) -> Tensor:
    """Symmetric (..., p, p) -> (..., p(p+1)/2), row by row, keeping the Frobenius norm."""
    p = matrices.shape[-1]
    row, column = torch.triu_indices(p, p, device=matrices.device)
    scale = torch.where(row == column, 1.0, math.sqrt(2))
    return matrices.flatten(-2).index_select(-1, row * p + column) * scale


def add_ridge(covariance: Tensor, share: float, least_trace: float) -> Tensor:
    """Σ += share · max(tr Σ, least_trace) · I, in place."""
    diagonal = covariance.diagonal(0, -2, -1)
    diagonal += share * diagonal.sum(-1, keepdim=True).clamp_min(least_trace)
    return covariance
