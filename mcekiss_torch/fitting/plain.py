"""The Euclidean and cosine distances: two methods, and what every default fit has to beat."""

import itertools

import torch
from torch import Tensor

from ..metric import MCEKISS, Reduction, Spectra
from . import recipe
from .folds import Survey, improves
from .pca import fit_normalization

#: Each one's form, unless another is asked for.
PLAIN_FORMS = {"cosine": "cosine", "euclidean": "psd"}


def plain_metric(name: str, sample: Tensor, device: torch.device, form: str) -> MCEKISS:
    form, width = PLAIN_FORMS[name] if form == "auto" else form, sample.shape[1]
    metric = MCEKISS.of([Spectra.isotropic(sample[:0].to(device), width, 0)], form)
    # Far from the origin, q² + g² − 2qg would lose the distance to rounding.
    reduction = fit_normalization(sample, [(0, width)], device)
    if "cosine" in (name, form):
        reduction = Reduction(reduction.blocks, form != "cosine", scale=reduction.scale)
    metric.reductions[0] = reduction
    return metric


def judge_plain(metrics: dict[str, MCEKISS], sample: Survey) -> tuple[str, dict[str, Tensor]]:
    """The better one, and each one's mean AP per held-out identity."""
    pooled = sample.fold((), torch.arange(len(sample.labels)), recipe.POOLED_ROWS)
    folds = itertools.chain(sample.folds(), [sample.validation or pooled])
    cosine, euclidean = zip(
        *([f.precision(m) for m in metrics.values()] for f in folds), strict=True
    )
    # The length of a wide row is mostly noise, and of a narrow one mostly not.
    wide = sample.features.shape[1] >= recipe.WIDE_BLOCK
    better = improves(torch.cat(cosine), torch.cat(euclidean), -recipe.SOME_EVIDENCE * wide)
    scores = {"cosine": torch.cat(cosine[:-1]), "euclidean": torch.cat(euclidean[:-1])}
    tied = wide and torch.equal(*scores.values())
    return "cosine" if better or tied else "euclidean", scores
