"""Fitting a `Reduction`: the mean and the principal components of a sample of rows."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..core.embedding import row_blocks
from ..core.parts import Part, Span
from ..core.precision import inner
from ..core.progress import track
from ..metric.reduction import Reduction, sketch
from ..metric.statistics import second_moment
from . import recipe
from .folds import Survey, seeded
from .task import Task

#: Above so many entries a matrix is rounded, so that a file holds it exactly in less space: to half
#: precision, and above the second to whole numbers up to `LEVELS`, which take four bits.
LARGE, HUGE, LEVELS = 1 << 18, 1 << 21, 7


def wide_reductions(task: Task, sample: Survey, parts: Sequence[Part]) -> nn.ModuleList:
    """The default's, per part: every dimension that the rows span, up to a cap, and a sketch."""
    rank = recipe.PROJECTION_BUDGET // sum(part.width for part in parts)
    rank = task.settings.pca or min(max(rank, recipe.LEAST_RANK), recipe.MOST_RANK)
    width = min(
        max(recipe.SKETCH_BUDGET // len(task.lots), recipe.LEAST_SKETCH), recipe.MOST_SKETCH
    )
    reductions, x, generator = nn.ModuleList(), sample.features, seeded(task.settings.seed)
    for part in track(parts, "reducing features"):
        widths = [stop - start for start, stop in part.blocks]
        unit_blocks = len(widths) > 1 and min(widths) >= recipe.WIDE_BLOCK
        reduction = fit_normalization(x, part.blocks, sample.device, unit_blocks)
        if min(rank, len(x) - 1) < part.width:
            fit_projection(reduction, x, rank)
            _coarsen(reduction)
            _add_sketch(reduction, width, generator)
        reductions.append(reduction)
    return reductions


def fit_normalization(
    sample: Tensor, blocks: Sequence[Span], device: torch.device, unit_blocks: bool = False
) -> Reduction:
    """Centre the columns. Extreme values are first scaled, so that their squares fit float32."""
    columns = [sample[:, start:stop] for start, stop in blocks]
    peak = torch.stack([torch.maximum(x.amax(), -x.amin()) for x in columns]).max()
    scale = None if peak == 0 or 1e-3 < peak < 1e3 else torch.exp2(-peak.log2().round())
    mean = torch.cat([x.mean(0) for x in columns]) * (1 if scale is None else scale)
    return Reduction(blocks, unit_blocks, scale=scale, mean=mean).to(device)


def fit_projection(reduction: Reduction, sample: Tensor, rank: int) -> None:
    """Give the reduction up to `rank` principal components, fewer if the rows span fewer."""
    assert reduction.mean is not None
    x = reduction.mean.new_empty((len(sample), reduction.width))
    for rows in row_blocks(len(x), reduction.width, 1 << 21):
        x[rows] = reduction.normalize(sample[rows].to(x.device))
    if reduction.width <= len(x):
        reduction.basis = compact(_leading(second_moment(x), rank, x.dtype)[1].T.to(x))
        return
    values, vectors = _leading(inner(x, x), min(rank, len(x) - 1), x.dtype)
    weights = (vectors / values.sqrt()).T.to(x)
    reduction.basis = x.new_empty((len(weights), reduction.width))
    for columns in row_blocks(reduction.width, len(x), 1 << 22):
        reduction.basis[:, columns] = inner(weights, x[:, columns].T)
    compact(reduction.basis)


def _coarsen(reduction: Reduction) -> None:
    """Round huge components. Statistics come later, so only the span has to be about right."""
    basis = reduction.basis
    if basis is not None and basis.numel() > HUGE:
        low, high = basis.aminmax(dim=0)
        reduction.grain = torch.maximum(high, -low) / LEVELS
        basis.div_(reduction.grain.clamp_min(1e-30)).round_().add_(0.0)


def _add_sketch(reduction: Reduction, width: int, generator: torch.Generator) -> None:
    """Have the reduction append a sketch of what lies outside its components."""
    assert reduction.basis is not None
    signs = torch.randint(2, (reduction.width,), generator=generator) * 2 - 1
    reduction.signs = signs.to(reduction.basis)
    factors = reduction.signs if reduction.grain is None else reduction.signs * reduction.grain
    width = min(reduction.width, width)
    reduction.leak = compact(
        torch.cat([sketch(v, factors, width) for v in reduction.basis.split(32)])
    )


def compact(matrix: Tensor) -> Tensor:
    """A large float32 matrix of values near 1 or less, rounded to half precision."""
    matrix = matrix.contiguous()
    large = matrix.numel() > LARGE and matrix.dtype == torch.float32
    return matrix.copy_(matrix.half()) if large else matrix


def _leading(matrix: Tensor, rank: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The largest eigenpairs that stand above the rounding noise of features in `dtype`."""
    values, vectors = torch.linalg.eigh(matrix.to(dtype) if len(matrix) > 1024 else matrix.double())
    real = int((values > values[-1] * 8 * torch.finfo(dtype).eps).sum())
    keep = max(1, min(rank, real))
    return values[-keep:].flip(0).clamp_min(1e-30), vectors[:, -keep:].flip(1)
