"""How well metrics search their folds, and whether one does better than another."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..metric import Mahalanobis
from . import recipe
from .folds import Fold
from .offsets import Search


class Marks(NamedTuple):
    """Mean AP per identity, fold after fold."""

    #: Of the held-out identities, among themselves and by δ.
    alone: Tensor
    #: Of all who are queried, in the mixed gallery and with offsets; averaged with `alone`, if any.
    overall: Tensor
    offset_weights: Tensor

    @classmethod
    def of(cls, searches: Sequence[Search], weights: Tensor) -> Marks:
        alone, overall = [], []
        for search in searches:
            fold = search.fold
            alone.append(fold.alone.precision(search.distances[: fold.held, : fold.held]))
            overall.append(fold.precision(search.scores(weights)))
            overall[-1][: len(alone[-1])].lerp_(alone[-1], 0.5)
        return cls(torch.cat(alone), torch.cat(overall), weights)

    def mean(self) -> float:
        return float(self.overall.mean())


def marks_alone(folds: Iterable[Fold], metrics: Iterable[Mahalanobis]) -> Tensor:
    """`Marks.alone` by itself, which is several times faster."""
    pairs = zip((fold.alone for fold in folds), metrics, strict=False)
    return torch.cat([fold.precision(metric(fold.features)) for fold, metric in pairs])


def improves(new: Tensor, old: Tensor, errors: float = recipe.SOME_EVIDENCE) -> bool:
    """Whether marks rise by more than so many standard errors, on the folds that both have."""
    gain = new[: len(old)] - old[: len(new)]
    if (freedom := len(gain) - 1) < 1:
        return bool(gain.mean() > recipe.LEAST_GAIN)
    errors *= 1 + (errors**2 + 1) / (4 * freedom)  # Student's t, to first order.
    return bool(gain.mean() > errors * gain.std() / len(gain) ** 0.5 + recipe.LEAST_GAIN)
