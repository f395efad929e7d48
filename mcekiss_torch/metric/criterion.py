"""The minimum classification error criterion, and the loop that descends on it."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

_FAR = 1e30


def mce_criterion(
    distances: Tensor,
    positive: Tensor,
    negative: Tensor,
    xi: float,
    *,
    offset: float = 0.0,
    hard: bool = False,
) -> Tensor:
    """The mean of sigmoid(ξh − offset), from distances and boolean pair masks, all (N, M).

    Soft: h = δ(x, x⁺) + log Σ exp(−δ(x, x⁻)), for every positive pair.
    Hard: h = max δ(x, x⁺) − min δ(x, x⁻), for every row (equations 14 to 18).
    Rows without a positive and a negative do not count; with none, the result is zero.
    """
    closeness = torch.where(negative, -distances, -_FAR)
    counted = positive & negative.any(1, keepdim=True)
    if hard:
        farthest = torch.where(positive, distances, -_FAR).amax(1)
        error, counted = farthest + closeness.amax(1), counted.any(1)
    else:
        error = distances + closeness.logsumexp(1, keepdim=True)
    losses = torch.where(counted, torch.sigmoid(xi * error - offset), 0)
    return losses.sum() / counted.sum().clamp_min(1)


def standardized(distances: Tensor, negative: Tensor) -> Tensor:
    """Distances in units of their deviation over different-person pairs.

    The criterion falls when a metric is merely scaled up; in these units it cannot be.
    """
    share = negative.to(distances.dtype)
    share = share / share.sum().clamp_min(1)
    centered = distances - (distances * share).sum()
    variance = (centered.square() * share).sum()
    # With one or two pairs the deviation can vanish.
    least = 1e-4 * (distances.detach().square() * share).sum() + 1e-20
    return centered * (variance + least).rsqrt()


def descend(
    optimizer: torch.optim.Optimizer, loss: Callable[[], Tensor], steps: int
) -> Iterator[Tensor]:
    """Take gradient steps, yielding the loss from before each."""
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.enable_grad():
            value = loss()
            value.backward()
        optimizer.step()
        yield value.detach()
