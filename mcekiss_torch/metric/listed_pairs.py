"""Fitting the closed form from labelled pairs, without ids."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..core.labels import Labels, check_length
from ..core.parts import Part
from ..core.tensors import check_finite
from .automatic import AutomaticFit, wide_reductions
from .baselines import baseline_reduction, kiss_spectra
from .folds import MIN_IDENTITIES
from .pairs import PairLabels, second_moment
from .problem import Fit, Labelled, check_columns, check_varied
from .selection import safe_shape
from .settings import PAPER_RANK, FitReport, Settings, Shape
from .smoothing import ClosedForm, smooth


def fit_listed_pairs(
    first: Tensor, second: Tensor, same: Labels, settings: Settings, parts: Sequence[Part] | None
) -> Fit:
    """The closed form from rows (N, D) of pairs."""
    if first.shape != second.shape:
        raise ValueError(
            f"expected sides of one shape, got {tuple(first.shape)} and {tuple(second.shape)}"
        )
    flags = torch.as_tensor(same, device=first.device)
    check_length(flags, len(first), "same flags")
    if flags.ndim != 1 or not ((flags == 0) | (flags.float().abs() == 1)).all():
        raise ValueError("expected `same` to hold True or 1 for one person, else False, 0 or -1")
    positive = flags > 0
    if positive.all() or not positive.any():
        raise ValueError("expected both same-person and different-person pairs")
    check_finite(first, "first features")
    check_finite(second, "second features")
    check_columns(first, parts)
    x, pairs = torch.cat([first, second]), int(positive.sum())
    check_varied(x, "pair")

    def covariances(y: Tensor) -> tuple[Tensor, Tensor]:
        differences = y[: len(first)] - y[len(first) :]
        return second_moment(differences[positive]), second_moment(differences[~positive])

    report = FitReport(settings.method, rows=len(x), notes=["The closed form, from listed pairs."])
    if settings.method in ("kiss", "mce-paper"):
        reduction = baseline_reduction(x, settings, parts)
        rank = None if settings.method == "kiss" else settings.rank or PAPER_RANK
        spectra = kiss_spectra(*covariances(reduction.in_blocks(x)), rank).to(x.dtype)
        report.form = "indefinite" if settings.form == "auto" else settings.form
        report.ranks = [reduction.rank]
        return Fit(
            [reduction], [spectra if report.form == "indefinite" else spectra.shared()], report
        )
    if settings.method not in ("mce", "smoothed"):
        raise ValueError(f"{settings.method} does not fit from pairs: use fit, or another method")
    reductions = wide_reductions(x, settings, parts)
    report.ranks = [reduction.rank for reduction in reductions]
    chosen = _choose_shape(first[positive], second[positive], settings, parts)
    shape = chosen or safe_shape(settings, 2 * pairs, pairs, max(report.ranks), x.shape[1])
    moments = (covariances(r.in_blocks(x)[:, : r.rank]) for r in reductions)
    form = ClosedForm([smooth(pair, 2 * pairs, shape.floor, x.dtype) for pair in moments], shape)
    report.record(shape, "Chosen on held-out pairs:" if chosen else "A safe closed form:")
    return Fit(reductions, form.install(reductions, form.weights()), report)


def _choose_shape(
    first: Tensor, second: Tensor, settings: Settings, parts: Sequence[Part] | None
) -> Shape | None:
    """Choose as `fit` would. Same-person pairs that share a row are one person."""
    rows, index = torch.cat([first, second]).unique(dim=0, return_inverse=True)
    ends, ids = index.view(2, -1), torch.arange(len(rows), device=rows.device)
    while (ids[ends[0]] != ids[ends[1]]).any():
        ids = ids.scatter_reduce(0, index, ids[ends].amin(0).repeat(2), "amin")
        ids = ids[ids]
    labels = PairLabels(ids)
    if len(labels.paired_identities()) < MIN_IDENTITIES:
        return None
    closed = replace(settings, method="smoothed")
    report = (
        AutomaticFit(
            Labelled(rows, labels), closed, parts or [Part("all", ((0, rows.shape[1]),))], None
        )
        .fit()
        .report
    )
    if report.floor is None:
        return None
    return Shape(report.form, report.floor, report.negative_weight, report.unit_length)
