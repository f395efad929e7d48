"""Choosing the closed form's shape on held-out identities: how much to smooth, above all."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from torch import Tensor

from ..metric import Mahalanobis
from ..metric.cohort import Cohort
from . import recipe
from .closed_form import Shape
from .folds import Fold, Out
from .marks import Marks, improves, marks_alone
from .offsets import Search, offset_weights


def choose_shape(
    shape: Shape,
    metric: Callable[[Shape, Out], Mahalanobis],
    folds: Sequence[Fold],
    cohorts: Sequence[Cohort],
    free_floor: bool,
) -> Shape:
    """Change one choice at a time, for a clear gain that costs held-out people nothing."""
    start, most, before = cohorts[0].weights, recipe.MOST_FLOOR, None
    alone = cache(lambda shape: marks_alone(folds, (metric(shape, fold.out) for fold in folds)))

    @cache
    def overall(shape: Shape) -> Tensor:
        metrics = (metric(shape, fold.out) for fold in folds)
        if not start.any():  # Trained rows lie like later ones, so offsets would change no choice.
            return Marks.of(list(map(Search.of, folds, metrics, strict=False)), start).overall
        searches = list(map(Search.of, folds, metrics, cohorts, strict=False))
        return Marks.of(searches, offset_weights(searches, start)).overall

    def best(shape: Shape, name: str, values: Sequence[Any]) -> Shape:
        others = [replace(shape, **{name: value}) for value in values]
        others = [s for s in others if s != shape and not improves(alone(shape), alone(s), 0)]
        better = [s for s in others if improves(overall(s), overall(shape), recipe.CLEAR_EVIDENCE)]
        return max(better, key=lambda s: float(overall(s).mean()), default=shape)

    # Few identities are easy to tell apart under any choice, and so are those that a network was
    # trained on. These flatter the plain distance, so easy folds never raise the floor.
    for _ in range(recipe.MOST_STRETCHES):
        if alone(shape).mean() > recipe.EASY:
            folds, most = [fold.stretched(recipe.STRETCH) for fold in folds], shape.floor
            alone.cache_clear()
    while shape != before:
        before, shape = shape, best(shape, "unit_length", (True, False))
        gammas = [shape.negative_weight * factor for factor in recipe.NEGATIVE_FACTORS]
        shape = best(shape, "negative_weight", gammas)
        floors = [shape.floor * factor for factor in recipe.FLOOR_FACTORS if free_floor]
        shape = best(shape, "floor", [x for x in floors if recipe.LEAST_FLOOR <= x <= most])
    return shape
