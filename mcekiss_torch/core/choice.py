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

    features: Tensor  # (F, Q, G)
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
            logits = torch.tensordot(weights.to(features), features, 1)
            chances, wanted = (logits.where(m, -torch.inf).softmax(1) for m in (offered, right))
            expected = features * chances
            mean, weighted = expected.sum(2), (expected * worth[:, None]).flatten(1)
            slope = slope + (((features * wanted).sum(2) - mean) @ worth).to(slope)
            spread = weighted @ features.flatten(1).T - (mean * worth) @ mean.T
            curvature = curvature + spread.to(slope)
        step = torch.linalg.solve(curvature, slope)
        weights = weights + step / (step.abs().max() / LONGEST_STEP).clamp_min(1)
        if step.abs().max() < SETTLED:
            break
    return weights
