"""Shorter vectors: a frame for `dims`, and the columns that a default gallery keeps."""

import torch
from torch import Tensor

from ..core.devices import release_memory
from ..core.precision import inner
from ..metric import Mahalanobis
from ..metric.frozen import Frame, project
from . import recipe
from .folds import Out, Survey, seeded
from .pca import compact, leading


def narrow(metric: Mahalanobis, survey: Survey, out: Out, dims: int | None) -> Mahalanobis:
    """Keep the directions that carry most of δ between training rows, of either sign."""
    factors = metric.factors() if dims else []
    if not dims or sum(len(factor.weights) for factor in factors) <= dims:
        return metric
    x, generator, parts = _sample(survey, out), seeded(0), []
    for reduce, factor in zip(metric.reductions, factors, strict=True):
        y = reduce(x)
        lengths = [factor.project(y, scaled).norm(dim=1, keepdim=True) for scaled in (True, False)]
        y = y * (lengths[0] / lengths[1].clamp_min(1e-30))
        # New people combine the parts in other ways than these rows do.
        parts.append(
            torch.cat([y, recipe.SHUFFLED * y[torch.randperm(len(y), generator=generator)]])
        )
    last = Frame(torch.cat(parts, 1), x.new_ones(2 * len(x))).factor(factors, metric.form)
    z = torch.cat([factor.project(y, False) for y, factor in zip(parts, factors, strict=True)], 1)
    values, vectors = leading(inner(z, last.axes[0].T), dims, x.dtype, signed=True)
    rows = inner((vectors * values.abs().rsqrt()).T.to(x), torch.cat(parts, 1).T)
    metric.frame = Frame(compact(rows), values.sign().to(x))
    return metric


def for_galleries(metric: Mahalanobis, survey: Survey) -> Mahalanobis:
    """Mark the frozen vectors' columns that add most to δ, of training rows and of new ones."""
    if metric.cohort is None or metric.frame or 4 * (metric.width or 0) <= recipe.GALLERY_COLUMNS:
        return metric
    release_memory()
    factors, shares = metric.factors(narrow=True), []
    for x in (_sample(survey, None), metric.cohort.rows):
        z = project((reduce(x) for reduce in metric.reductions), factors, metric.form)
        shares.append(z.weighted().mul(z.vectors).abs().mean(0))
    order = (shares[0] + shares[1]).argsort(descending=True, stable=True)
    metric.cohort.kept = (order.argsort() < recipe.GALLERY_COLUMNS).to(x)
    return metric


def _sample(survey: Survey, out: Out) -> Tensor:
    rows = survey.some(survey.training_rows(out), recipe.NARROWING_ROWS)
    return survey.features[rows].sub_(survey.origin(out)).to(survey.device)
