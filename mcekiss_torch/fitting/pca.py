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


def wide_reductions(task: Task, sample: Survey, parts: Sequence[Part]) -> nn.ModuleList:
    """The default's, per part: every dimension that the rows span, up to a cap, and a sketch."""
    rank = recipe.PROJECTION_BUDGET // sum(part.width for part in parts)
    rank = task.settings.pca or min(max(rank, recipe.LEAST_RANK), recipe.MOST_RANK)
    width = max(recipe.SKETCH_BUDGET // len(task.lots), recipe.LEAST_SKETCH)
    reductions, x, generator = nn.ModuleList(), sample.features, seeded(task.settings.seed)
    for part in track(parts, "reducing features"):
        widths = [stop - start for start, stop in part.blocks]
        unit_blocks = len(widths) > 1 and min(widths) >= recipe.WIDE_BLOCK
        reduction = fit_normalization(x, part.blocks, sample.device, unit_blocks)
        if min(rank, len(x) - 1) < part.width:
            fit_projection(reduction, x, rank)
            _round_and_sketch(reduction, min(width, recipe.MOST_SKETCH, part.width), generator)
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
        reduction.basis = compact(leading(second_moment(x), rank, x.dtype)[1].T.to(x))
        return
    values, vectors = leading(inner(x, x), min(rank, len(x) - 1), x.dtype)
    weights = (vectors / values.sqrt()).T.to(x)
    reduction.basis = x.new_empty((len(weights), reduction.width))
    for columns in row_blocks(reduction.width, len(x), 1 << 22):
        reduction.basis[:, columns] = inner(weights, x[:, columns].T)
    compact(reduction.basis)


def _round_and_sketch(reduction: Reduction, width: int, generator: torch.Generator) -> None:
    """Round huge components, which need only their span to be about right, and sketch the rest."""
    basis = reduction.basis
    assert basis is not None
    signs = torch.randint(2, (reduction.width,), generator=generator).to(basis) * 2 - 1
    if basis.numel() > recipe.HUGE:
        reduction.grain = torch.maximum(basis.amax(0), -basis.amin(0)) / recipe.LEVELS
        basis.div_(reduction.grain.clamp_min(1e-30)).round_().add_(0.0)  # Adding 0 mends -0.
    factors = signs if reduction.grain is None else signs * reduction.grain
    leak = torch.cat([sketch(rows, factors, width) for rows in basis.split(32)])
    reduction.signs, reduction.leak = signs, compact(leak)


def compact(matrix: Tensor) -> Tensor:
    """A large float32 matrix, rounded to half precision if that can hold its values."""
    matrix = matrix.contiguous()
    if matrix.numel() <= recipe.LARGE or matrix.dtype != torch.float32:
        return matrix
    half = matrix.half()
    return matrix.copy_(half) if torch.stack(half.aminmax()).isfinite().all() else matrix


def leading(
    matrix: Tensor, rank: int, dtype: torch.dtype, signed: bool = False
) -> tuple[Tensor, Tensor]:
    """The largest eigenpairs that stand above the rounding noise of features in `dtype`."""
    values, vectors = torch.linalg.eigh(matrix.to(dtype) if len(matrix) > 1024 else matrix.double())
    sizes, order = (values.abs() if signed else values).sort(descending=True)
    real = int((sizes > sizes[0] * 8 * torch.finfo(dtype).eps).sum())
    kept = order[: max(1, min(rank, real))]
    return values[kept].where(sizes[: len(kept)] > 0, 1e-30), vectors[:, kept]
