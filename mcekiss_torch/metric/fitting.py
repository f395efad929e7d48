"""From a user's arguments to a `Fit`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from ..core.labels import Labels, as_text, check_length
from ..core.parts import Part
from ..core.precision import full_precision
from ..core.processes import gather_objects, gather_rows
from ..core.tensors import Matrix, as_matrix
from .automatic import AutomaticFit
from .baselines import fit_baseline
from .problem import Fit, Labelled, check_columns
from .settings import Settings


@contextmanager
def fitting_mode(device: torch.device) -> Iterator[None]:
    """Full precision and no graph, but able to take steps even inside `inference_mode`."""
    with torch.inference_mode(False), torch.no_grad(), full_precision(device):
        yield


def fit_ids(
    data: Labelled, settings: Settings, parts: Sequence[Part] | None, validation: Labelled | None
) -> Fit:
    check_columns(data.features, parts)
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
