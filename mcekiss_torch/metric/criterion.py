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
    offset: float = 0.0,
    softness: float = 0.0,
) -> Tensor:
    """The mean of sigmoid(ξh − offset), from distances and boolean pair masks, all (N, M).

    With no softness, h = max δ(x, x⁺) − min δ(x, x⁻) for every row (equations 14 to 18).
    With softness s, h = δ(x, x⁺) + s log Σ exp(−δ(x, x⁻) / s) for every positive pair.
    Rows without a positive and a negative do not count; with none, the result is zero.
    """
    if not distances.numel():
        return distances.sum()
    others = torch.where(negative, distances, _FAR)
    counted = positive & negative.any(1, keepdim=True)
    if softness:
        error = distances + softness * (others / -softness).logsumexp(1, keepdim=True)
    else:
        farthest = torch.where(positive, distances, -_FAR).max(1).values
        error, counted = farthest - others.min(1).values, counted.any(1)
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
