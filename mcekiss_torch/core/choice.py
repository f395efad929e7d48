"""Conditional logit: the weights under which a softmax over options picks the right ones."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

NEWTON_STEPS, SETTLED = 12, 0.02
#: No step moves a weight by more than this, which keeps Newton's method from overshooting.
LONGEST_STEP = 1.0


class Choices(NamedTuple):
    """Q choices among G options with F features each. Every choice has a right option."""

    features: Tensor  # (Q or 1, F, G)
    offered: Tensor  # (Q, G), boolean
    right: Tensor  # (Q, G), boolean
    #: How many independent observations each choice is worth: (Q,).
    worth: Tensor


def fit_weights(batches: Sequence[Choices], prior: Tensor, deviations: Tensor) -> Tensor:
    """The likeliest weights (F,), under a Gaussian prior with this mean and these deviations."""
    weights, stiffness = prior, deviations**-2
    for _ in range(NEWTON_STEPS):
        slope, curvature = stiffness * (prior - weights), torch.diag(stiffness)
        for features, offered, right, worth in batches:
            logits = weights.to(features) @ features
            chances, wanted = (logits.where(m, -torch.inf).softmax(1) for m in (offered, right))
            mean = features @ chances[:, :, None]
            spread = (features * chances[:, None]) @ features.mT - mean @ mean.mT
            slope = slope + (worth @ (features @ wanted[:, :, None] - mean)[:, :, 0]).to(slope)
            curvature = curvature + (worth[:, None, None] * spread).sum(0).to(slope)
        step = torch.linalg.solve(curvature, slope)
        weights = weights + step / (step.abs().max() / LONGEST_STEP).clamp_min(1)
        if step.abs().max() < SETTLED:
            break
    return weights
