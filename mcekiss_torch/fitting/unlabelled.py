"""Guessing identities for a fit without labels: group, fit smoothed KISS on that, and repeat."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.labels import Labels, encode
from ..core.pairs import PairLabels
from ..core.parts import Part, outer_blocks, plain_blocks, whole
from ..core.precision import inner
from ..core.progress import track
from ..core.tensors import unit_rows
from ..evaluation.doubts import Doubts
from ..evaluation.verdicts import Calibration
from ..metric import Mahalanobis
from ..metric.statistics import Statistics, second_moment
from . import recipe
from .crowds import Crowd
from .folds import reduce, seeded
from .pca import fit_normalization, fit_projection

#: Given row numbers and a function of a batch of features, its results for those rows on the CPU.
Take = Callable[[np.ndarray, Callable[[Tensor], Tensor]], Tensor]


def guess_ids(
    take: Take,
    count: int,
    parts: Sequence[Part] | None,
    cameras: Labels | None,
    groups: Labels | None,
    seed: int,
) -> Tensor:
    """A number for each of `count` rows, equal for those that seem to show one individual."""
    if count < recipe.LEAST_UNLABELLED:
        raise ValueError(f"expected {recipe.LEAST_UNLABELLED} or more rows to group, got {count}")
    some = torch.randperm(count, generator=seeded(seed))[: recipe.GUESS_ROWS].sort().values
    blocks, weights = _reduced(take, take(some.numpy(), lambda x: x), count, parts)
    views = [None if column is None else encode(column)[0] for column in (cameras, groups)]
    # A view that all rows share parts nothing.
    views = [None if view is None or not view.any() else view for view in views]
    spreads: list[Tensor | None] = [None] * len(blocks)
    for turn in track(range(recipe.NEARNESS_ROUNDS + recipe.COMPANY_ROUNDS), "grouping"):
        mapped = (_mapped(y, spread) for y, spread in zip(blocks, spreads, strict=True))
        z = [_centred(y, views[0]) * weight for y, weight in zip(mapped, weights, strict=True)]
        crowd = Crowd.of(unit_rows(torch.cat(z, 1)), some, *views)
        if turn < recipe.NEARNESS_ROUNDS:
            ids = crowd.by_nearness()
            size = float(ids.bincount()[ids].float().median())
        else:
            ids = crowd.by_company(size)
        labels = replace(PairLabels(ids, views[0], views[1]).usable(), across=False)
        if len(labels.paired_identities()) < 2:
            raise ValueError(
                "no rows stand out as one individual's, so there is nothing to learn from: each "
                "needs several photos, from different groups if there are groups"
            )
        spreads = [Statistics.of(y, labels, True).covariances()[0] for y in blocks]
    return ids


def mark_guessed(metric: Mahalanobis, ids: Tensor) -> Mahalanobis:
    """Say in the report and in every search that nobody checked these identities."""
    assert metric.report is not None
    sizes, metric.doubts = ids.bincount(), Doubts()
    metric.report.notes.insert(
        0,
        f"No labels: {int(sizes[sizes > 1].sum()):,} rows fell into {int((sizes > 1).sum()):,} "
        "groups, which stand in for identities. They flatter every held-out figure.",
    )
    if isinstance(calibration := metric.calibration, Calibration):
        metric.calibration = replace(calibration, guessed=True)
    return metric


def _reduced(
    take: Take, sample: Tensor, count: int, parts: Sequence[Part] | None
) -> tuple[Sequence[Tensor], list[float]]:
    """Each block's leading components, and its weight. Networks' own outputs have been trained."""
    width = sample.shape[1]
    spans, own = outer_blocks(parts or whole(width)), plain_blocks(parts, width)
    reductions: Any = torch.nn.ModuleList()
    for span in spans:
        reductions.append(fit_normalization(sample, [span], sample.device, len(spans) > 1))
        fit_projection(reductions[-1], sample, recipe.GUESS_RANK)
    rows = take(np.arange(count), lambda x: reduce(reductions.to(x.device), x))
    weights = [recipe.OUTPUT_WEIGHT if span in own else 1.0 for span in spans]
    return rows.split([reduction.rank for reduction in reductions], 1), weights


def _mapped(y: Tensor, same: Tensor | None) -> Tensor:
    """Under the smoothed KISS metric of this Σ₁, in its psd form. Without one, mildly whitened."""
    variance = second_moment(y)
    floor = recipe.GUESS_FLOOR * y.square().mean().clamp_min(1e-30) * torch.eye(y.shape[1])
    if same is None:
        metric = (recipe.FIRST_SPREAD * variance + floor).inverse()
    else:
        different = (2 * variance + floor).inverse()
        metric = (same.double() + floor).inverse() - recipe.GUESS_NEGATIVE_WEIGHT * different
    values, vectors = torch.linalg.eigh(metric)
    return inner(y, (vectors * values.relu().sqrt()).T.to(y))


def _centred(y: Tensor, cameras: Tensor | None) -> Tensor:
    """Unit rows, less their camera's mean as far as it has rows to show it."""
    if cameras is not None:
        sizes = cameras.bincount()[:, None]
        sums = y.new_zeros((len(sizes), y.shape[1])).index_add_(0, cameras, y)
        y = y - (sums / (sizes + recipe.CAMERA_INERTIA))[cameras]
    return unit_rows(y)
