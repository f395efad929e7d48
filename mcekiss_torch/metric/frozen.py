"""The one path from rows to vectors, and a metric as fixed layers on that path."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..core.embedding import Embedding
from ..core.precision import full_precision
from ..core.tensors import Matrix, as_matrix, join, unit_rows
from .reduction import Reduction
from .spectra import Factor


def embed(x: Tensor, parts: Sequence[tuple[Reduction, Factor]], form: str) -> Embedding:
    """Reduce and project each part of the rows (N, D), then apply the form."""
    with full_precision(x.device):
        vectors = join([factor.project(reduce(x)) for reduce, factor in parts])
    weights = torch.cat([factor.weights for _, factor in parts]).to(vectors.dtype)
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

    A query vector's inner product with a gallery vector is δ(q, 0) − δ(q, g), so the largest inner
    products are the nearest neighbours, in every form.
    """

    def __init__(self, parts: Sequence[tuple[Reduction, Factor]], form: str, width: int) -> None:
        super().__init__()
        self.form, self.width = form, width
        self.parts: Any = nn.ModuleList()
        for reduction, factor in parts:
            # This copy shares the large buffers, but moves between devices on its own.
            part: Any = copy.deepcopy(reduction, {id(b): b for b in reduction.buffers()})
            for name in ("axes", "weights", "lengths"):
                part.register_buffer(name, getattr(factor, name))
            part.remainder = factor.remainder
            self.parts.append(part)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        z = self._embed(features)
        return z.query_vectors(), z.gallery_vectors()

    def embed(self, features: Matrix) -> Embedding:
        return self._embed(accept(features, self.width, next(self.buffers())))

    def query_vectors(self, features: Matrix) -> Tensor:
        return self.embed(features).query_vectors()

    def gallery_vectors(self, features: Matrix) -> Tensor:
        return self.embed(features).gallery_vectors()

    def _embed(self, x: Tensor) -> Embedding:
        parts = [(p, Factor(p.axes, p.weights, p.lengths, p.remainder)) for p in self.parts]
        return embed(x, parts, self.form)
