"""From a user's arguments to a `Fit`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..distributed import gather_objects, gather_rows
from ..labels import Labels, as_text, check_length
from ..matrices import Matrix, as_matrix, check_finite
from ..parts import Part
from ..precision import full_precision
from .automatic import AutomaticFit, wide_reductions
from .baselines import baseline_reduction, fit_baseline, kiss_spectra
from .pairs import second_moment
from .problem import Fit, Labelled, check_varied
from .selection import safe_shape
from .settings import PAPER_RANK, FitReport, Settings
from .smoothing import ClosedForm, smooth


@contextmanager
def fitting_mode(device: torch.device) -> Iterator[None]:
    """Full precision and no graph, but able to take steps even inside `inference_mode`."""
    with torch.inference_mode(False), torch.no_grad(), full_precision(device):
        yield


def fit_ids(
    data: Labelled, settings: Settings, parts: Sequence[Part] | None, validation: Labelled | None
) -> Fit:
    _check_columns(data.features, parts)
    if validation is not None and validation.features.shape[1] != data.features.shape[1]:
        raise ValueError(
            f"validation rows have {validation.features.shape[1]} features, "
            f"but training rows have {data.features.shape[1]}"
        )
    if settings.method in ("mce", "smoothed"):
        fit = AutomaticFit(data, settings, parts, validation).fit()
    elif validation is None:
        fit = fit_baseline(data, settings, parts)
    else:
        raise ValueError(f"{settings.method} chooses nothing, so it has no use for validation")
    fit.report.rows, fit.report.identities = len(data.labels), len(data.labels.ids.unique())
    fit.report.notes[:0] = data.notes
    return fit


def fit_listed_pairs(
    first: Tensor, second: Tensor, same: Labels, settings: Settings, parts: Sequence[Part] | None
) -> Fit:
    """The closed form from rows (N, D) of pairs. Without ids nothing can be held out or chosen."""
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
    _check_columns(first, parts)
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
    shape = safe_shape(settings, 2 * pairs, pairs, max(report.ranks), x.shape[1])
    moments = (covariances(r.in_blocks(x)[:, : r.rank]) for r in reductions)
    form = ClosedForm([smooth(pair, 2 * pairs, shape.floor, x.dtype) for pair in moments], shape)
    report.record(shape, "Without ids nothing can be held out, so the smoothing is the safe one:")
    return Fit(reductions, form.install(reductions, form.weights()), report)


def gather_shards(features: Matrix, *columns: Labels | None) -> tuple[Any, ...]:
    """Every process's features and labels, joined in rank order. All raise if one's are wrong."""
    x = as_matrix(features).detach()
    texts = [None if column is None else as_text(column).tolist() for column in columns]
    shards = gather_objects((x.shape, x.dtype, texts))
    for rank, (shape, dtype, theirs) in enumerate(shards):
        for column in theirs:
            check_length(column, shape[0], f"labels on rank {rank}")
        if (shape[1], dtype, [c is None for c in theirs]) != (
            x.shape[1],
            x.dtype,
            [c is None for c in texts],
        ):
            raise ValueError(
                "expected the same feature width, dtype and kinds of label on every rank"
            )
    joined = [
        None if own is None else [label for _, _, theirs in shards for label in theirs[i] or []]
        for i, own in enumerate(texts)
    ]
    return gather_rows(x), *joined


def _check_columns(x: Tensor, parts: Sequence[Part] | None) -> None:
    needed = max((stop for part in parts or () for _, stop in part.blocks), default=1)
    if x.shape[1] < needed:
        raise ValueError(f"the parts need {needed} feature columns, got {x.shape[1]}")
