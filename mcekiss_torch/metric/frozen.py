"""The one path from rows to vectors, and a metric as fixed layers on that path."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..core.embedding import Embedding
from ..core.precision import full_precision
from ..core.tensors import Matrix, as_matrix, join, unit_rows
from .cohort import Cohort, Offsets
from .reduction import Reduction
from .spectra import Factor


class Frame(nn.Module):
    """What `dims` keeps of δ(d) = dᵀMd: Σ signs · (bᵀMd)², over reduced `rows` b (dims, K)."""

    rows: Tensor
    signs: Tensor

    def __init__(self, rows: Tensor, signs: Tensor) -> None:
        super().__init__()
        self._buffers.update(rows=rows, signs=signs)

    def factor(self, factors: Sequence[Factor], form: str) -> Factor:
        """The map from these factors' columns to the narrow vectors."""
        parts = self.rows.split([factor.axes.shape[1] + factor.extra for factor in factors], 1)
        columns = join([f.project(y, scaled=False) for y, f in zip(parts, factors, strict=True)])
        weights = torch.cat([factor.weights for factor in factors]).to(columns)
        axes = columns * (weights if form == "indefinite" else weights.relu())
        return Factor(False, 0, axes=axes.T[None], weights=self.signs, lengths=None)


def project(
    parts: Iterable[Tensor], factors: Sequence[Factor], form: str, last: Factor | None = None
) -> Embedding:
    """Project each part's reduced rows, then all by the `last` factor, and apply the form."""
    with full_precision(factors[0].weights.device):
        vectors = join([factor.project(y) for y, factor in zip(parts, factors, strict=True)])
        vectors = vectors if last is None else last.project(vectors)
    weights = torch.cat([f.weights for f in ([last] if last else factors)]).to(vectors.dtype)
    if form == "indefinite":
        return Embedding(vectors, weights)
    kept = weights > 0
    # The inner `where` keeps the root's gradient finite in the dropped directions.
    vectors = vectors * torch.where(kept, torch.where(kept, weights, 1).sqrt(), 0)
    return Embedding(unit_rows(vectors) if form == "cosine" else vectors)


def accept(features: Matrix, width: int, like: Tensor) -> Tensor:
    """Features as a matrix on the metric's device, in the wider of its precision and theirs."""
    x = as_matrix(features)
    if x.shape[1] != width:
        raise ValueError(f"the metric takes {width} features, got {x.shape[1]}")
    return x.to(like.device, torch.promote_types(x.dtype, like.dtype))


class FrozenMetric(nn.Module):
    """`MCEKISS.freeze()`: features (N, D) -> query vectors and gallery vectors, both (N, R + 1).

    This is what searches rank by: δ(q, g) less the gallery row's offset. A query vector's inner
    product with a gallery vector is δ(q, 0) less that, so the largest are the best matches.
    With `compact`, wide vectors keep only the cohort's `kept` columns, and the others' length.
    """

    columns: Tensor | None

    def __init__(
        self,
        reductions: Sequence[Reduction],
        factors: Sequence[Factor],
        last: Factor | None,
        cohort: Cohort | None,
        form: str,
        width: int,
        compact: bool,
    ) -> None:
        super().__init__()
        self.form, self.width, self.last = form, width, last
        # These copies share the large buffers, but move between devices on their own.
        shared = {id(buffer): buffer for m in (*reductions, *factors) for buffer in m.buffers()}
        self.reductions = nn.ModuleList(copy.deepcopy(r, shared) for r in reductions)
        self.factors: Any = nn.ModuleList(copy.deepcopy(f, shared) for f in factors)
        widths = [r.rank + r.sketch_width for r in reductions]
        self.offsets: Offsets | None = None
        columns = None
        if cohort is not None:
            z = project(cohort.rows.split(widths, 1), factors, form, last)
            self.offsets = Offsets(cohort, z)
            # Another form than the fitted one has other columns.
            if compact and cohort.kept is not None and len(cohort.kept) == z.vectors.shape[1]:
                columns = cohort.kept.nonzero()[:, 0]
        self.register_buffer("columns", columns)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        z = self._embed(features)
        return z.query_vectors(), z.gallery_vectors()

    def embed(self, features: Matrix) -> Embedding:
        return self._embed(accept(features, self.width, self.factors[0].weights))

    def query_vectors(self, features: Matrix) -> Tensor:
        return self.embed(features).query_vectors()

    def gallery_vectors(self, features: Matrix) -> Tensor:
        return self.embed(features).gallery_vectors()

    def _embed(self, x: Tensor) -> Embedding:
        with full_precision(x.device):
            reduced = [reduce(x) for reduce in self.reductions]
            z = project(reduced, self.factors, self.form, self.last)
            if self.offsets is not None:
                z = replace(z, offsets=self.offsets(z, join(reduced)))
        return z if self.columns is None else z.compact(self.columns)
