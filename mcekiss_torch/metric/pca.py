"""Fitting a `Reduction`: the mean and the principal components of the training rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..core.embedding import row_blocks
from ..core.parts import Span
from ..core.precision import inner
from .pairs import second_moment
from .reduction import Reduction, compact, sketch

#: The largest matrix that PCA decomposes. Wider features are reduced from a sample of rows.
MAX_SIDE = 4096
SKETCH_WIDTH = 768


def fit_normalization(
    features: Tensor, blocks: Sequence[Span], *, unit_input: bool = False, unit_blocks: bool = False
) -> Reduction:
    """Centre the columns, after a scaling that keeps squares within float32's range."""
    reduction = Reduction(blocks, unit_input=unit_input, scale=unit_scale(features, blocks))
    rows = row_blocks(len(features), reduction.width, 1 << 21)
    sums = torch.stack([reduction.normalize(features[block]).sum(0) for block in rows])
    reduction.mean = (sums.double().sum(0) / len(features)).to(features.dtype)
    reduction.unit_blocks = unit_blocks
    return reduction


def unit_scale(features: Tensor, blocks: Sequence[Span]) -> Tensor | None:
    """A power of two that brings extreme values near 1; None if they are moderate."""
    columns = [features[:, start:stop] for start, stop in blocks]
    peak = torch.stack([torch.maximum(x.amax(), -x.amin()) for x in columns]).max()
    return None if peak == 0 or 1e-3 < peak < 1e3 else torch.exp2(-peak.log2().round())


def fit_projection(
    reduction: Reduction, features: Tensor, rank: int, generator: torch.Generator
) -> None:
    """Give the reduction up to `rank` principal components, fewer if the rows span fewer."""
    count, width = len(features), reduction.width
    if width <= min(count, MAX_SIDE):
        moment = features.new_zeros((width, width), dtype=torch.float64)
        for rows in row_blocks(count, width):
            moment += second_moment(reduction.normalize(features[rows])) * (rows.stop - rows.start)
        reduction.basis = (
            _leading(moment, rank, features.dtype)[1].T.contiguous().to(features.dtype)
        )
        return
    sample = torch.randperm(count, generator=generator)[: max(MAX_SIDE, rank)].sort().values
    pieces = sample.to(features.device).split(256)
    x = features.new_empty((len(sample), width))
    for rows, target in zip(pieces, x.split(256), strict=True):
        target.copy_(reduction.normalize(features[rows]))
    values, vectors = _leading(inner(x, x).double(), min(rank, count - 1), features.dtype)
    reduction.basis = compact(inner((vectors / values.sqrt()).T.to(x), x.T))


def add_sketch(reduction: Reduction, generator: torch.Generator) -> None:
    """Have the reduction append a sketch of what lies outside its components."""
    assert reduction.basis is not None
    signs = torch.randint(2, (reduction.width,), generator=generator) * 2 - 1
    reduction.signs, reduction.rest_scale = signs.to(reduction.basis), reduction.basis.new_ones(())
    width = min(reduction.width, SKETCH_WIDTH)
    reduction.leak = compact(
        torch.cat([sketch(v, reduction.signs, width) for v in reduction.basis.split(32)])
    )


def _leading(matrix: Tensor, rank: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The largest eigenpairs that stand above the rounding noise of features in `dtype`."""
    values, vectors = torch.linalg.eigh(matrix.to(dtype) if len(matrix) > 1024 else matrix)
    real = int((values > values[-1] * 8 * torch.finfo(dtype).eps).sum())
    keep = max(1, min(rank, real))
    return values[-keep:].flip(0).clamp_min(1e-30), vectors[:, -keep:].flip(1)
