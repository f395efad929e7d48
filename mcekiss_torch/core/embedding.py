"""Vectors with a signed squared distance: what every form of metric comes down to."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from .precision import full_precision, inner
from .tensors import Matrix, as_matrix, check_finite, join


@dataclass(frozen=True)
class Embedding:
    """Rows z (N, R) under δ(q, g) = Σ_r weights_r (q_r − g_r)². No weights means Euclidean.

    A row's entry in `offsets` (N,) is taken off the distances to it when it is in a gallery.
    Its entry in `rest` (N,) is δ(z, 0) in what `compact` dropped, which no two rows share.
    """

    vectors: Tensor
    weights: Tensor | None = None
    offsets: Tensor | None = None
    rest: Tensor | None = None

    @classmethod
    def unpack(cls, packed: Tensor, like: Embedding) -> Embedding:
        """The inverse of `packed`, for rows of the same metric as `like`."""
        width = like.vectors.shape[1]
        return cls(packed[:, :width], like.weights, *packed[:, width:].T)

    def packed(self) -> Tensor:
        """All that belongs to a row, as one matrix whose batches can be joined."""
        return join(
            [self.vectors, *(x[:, None] for x in (self.offsets, self.rest) if x is not None)]
        )

    def compact(self, columns: Tensor) -> Embedding:
        """These columns alone, rounded to a byte each. Weights of ±1 make the error even."""
        x, weights = self.vectors[:, columns], self.weights
        if weights is not None:
            x, weights = x * weights[columns].abs().sqrt(), weights[columns].sign()
        step = byte_steps(x)
        kept = Embedding(x + ((x / step).round() * step - x).detach(), weights)
        return replace(kept, offsets=self.offsets, rest=self.norms() - kept.norms())

    def __len__(self) -> int:
        return len(self.vectors)

    def __getitem__(self, rows: slice | Tensor) -> Embedding:
        others = (None if x is None else x[rows] for x in (self.offsets, self.rest))
        return Embedding(self.vectors[rows], self.weights, *others)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if self.weights is not None:
            raise ValueError(
                "an indefinite metric's vectors mean nothing without their weights: fit with "
                'form="cosine" (--form cosine) for plain unit vectors'
            )
        return np.array(self.vectors.detach().cpu().numpy(), dtype)

    def to(self, device: torch.device) -> Embedding:
        others = (
            None if x is None else x.to(device) for x in (self.weights, self.offsets, self.rest)
        )
        return Embedding(self.vectors.to(device), *others)

    def weighted(self) -> Tensor:
        return self.vectors if self.weights is None else self.vectors * self.weights

    def norms(self) -> Tensor:
        """δ(z, 0): (N,)."""
        if self.weights is None:
            norms = torch.linalg.vector_norm(self.vectors, dim=1).square()
        else:
            norms = (self.weighted() * self.vectors).sum(1)
        return norms if self.rest is None else norms + self.rest

    def distances(self, gallery: Embedding, gallery_norms: Tensor | None = None) -> Tensor:
        """δ of every row to every gallery row, less that row's offset: (Q, G), differentiable."""
        with full_precision(self.vectors.device):
            products = inner(self.weighted(), gallery.vectors)
        own = products.diagonal() if gallery is self and self.rest is None else self.norms()
        if gallery_norms is None:
            gallery_norms = own if gallery is self else gallery.norms()
        result = torch.add(gallery_norms, products, alpha=-2)
        result += own[:, None]
        result = result.clamp_min_(0) if self.weights is None else result
        return result if gallery.offsets is None else result - gallery.offsets

    def paired(self, other: Embedding) -> Tensor:
        """δ of row i to the other's row i: (N,)."""
        rest = None if self.rest is None or other.rest is None else self.rest + other.rest
        return replace(self, vectors=self.vectors - other.vectors, rest=rest).norms()

    def query_vectors(self) -> Tensor:
        """[2Mq, −1]. Its inner product with a gallery vector is δ(q, 0) less the distance."""
        return torch.cat([2 * self.weighted(), -torch.ones_like(self.vectors[:, :1])], 1)

    def gallery_vectors(self) -> Tensor:
        """[g, gᵀMg − offset]."""
        last = self.norms() if self.offsets is None else self.norms() - self.offsets
        return torch.cat([self.vectors, last[:, None]], 1)


class Metric(Protocol):
    def embed(self, features: Matrix) -> Embedding: ...


@torch.no_grad()
def embed_pair(
    query: Matrix | Embedding, gallery: Matrix | Embedding, metric: Metric | None
) -> tuple[Embedding, Embedding]:
    """Check and embed both sides. An `Embedding` passes through."""
    if isinstance(query, Embedding) and isinstance(gallery, Embedding):
        return query, gallery
    q, g = as_matrix(query, "query features"), as_matrix(gallery, "gallery features")
    check_finite(q, "query features")
    check_finite(g, "gallery features")
    if q.shape[1] != g.shape[1]:
        raise ValueError(f"queries have {q.shape[1]} features but the gallery has {g.shape[1]}")
    if metric is not None:
        return metric.embed(q), metric.embed(g)
    # Far from the origin, q² + g² − 2qg would lose the distance to rounding.
    center = g.mean(0)
    return Embedding(q.to(g) - center), Embedding(g - center)


def byte_steps(x: Tensor) -> Tensor:
    """Per row, the step that spreads its numbers over a signed byte: (N, 1)."""
    return x.abs().amax(1, keepdim=True).clamp_min(1e-30) / 127


def row_blocks(rows: int, columns: int, entries: int = 1 << 24) -> list[slice]:
    """Slices of rows such that a block of a (rows, columns) matrix has at most so many entries."""
    step = max(1, entries // max(columns, 1))
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


def distance_blocks(
    query: Embedding, gallery: Embedding, blocks: list[slice]
) -> Iterator[tuple[slice, Tensor]]:
    """The distance matrix, some rows at a time."""
    # A product may copy its operands, so the gallery goes in tiles too.
    tiles = [(gallery[tile], gallery[tile].norms()) for tile in row_blocks(*gallery.vectors.shape)]
    for rows in blocks:
        yield rows, join([query[rows].distances(*tile) for tile in tiles])
