"""A metric as plain, fixed layers: for repeated use, ONNX and inner-product indexes."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..core.embedding import Embedding
from ..core.precision import full_precision
from ..core.tensors import Matrix, as_matrix
from .reduction import Reduction
from .spectra import Spectra, embedding, join, project


class Factor(nn.Module):
    """One part's reduction, orthonormal basis and signed weights."""

    basis: Tensor
    weights: Tensor

    def __init__(self, reduction: Reduction, spectra: Spectra) -> None:
        super().__init__()
        basis, weights = spectra.factor()
        self.reduction, self.tail = reduction, spectra.log_tail is not None
        self.register_buffer("basis", basis)
        self.register_buffer("weights", weights)

    def forward(self, features: Tensor) -> Tensor:
        return project(self.reduction(features), self.basis, self.tail)


class FrozenMetric(nn.Module):
    """`MCEKISS.freeze()`: features (N, D) -> query vectors and gallery vectors, both (N, R + 1).

    A query vector's inner product with a gallery vector is δ(q, 0) − δ(q, g), so the largest inner
    products are the nearest neighbours, in every form.
    """

    def __init__(self, factors: Sequence[Factor], form: str, width: int) -> None:
        super().__init__()
        self.factors, self.form, self.width = nn.ModuleList(factors), form, width

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        z = self._embed(features)
        return z.query_vectors(), z.gallery_vectors()

    def embed(self, features: Matrix) -> Embedding:
        weights = self._weights()
        x = accept(features, self.width, weights)
        with full_precision(x.device):
            return self._embed(x)

    def query_vectors(self, features: Matrix) -> Tensor:
        return self.embed(features).query_vectors()

    def gallery_vectors(self, features: Matrix) -> Tensor:
        return self.embed(features).gallery_vectors()

    def _weights(self) -> Tensor:
        return torch.cat([factor.get_buffer("weights") for factor in self.factors])

    def _embed(self, x: Tensor) -> Embedding:
        return embedding(join([factor(x) for factor in self.factors]), self._weights(), self.form)


def accept(features: Matrix, width: int, like: Tensor) -> Tensor:
    """Features as a matrix on the metric's device, in the wider of its precision and theirs."""
    x = as_matrix(features)
    if x.shape[1] != width:
        raise ValueError(f"the metric takes {width} features, got {x.shape[1]}")
    return x.to(like.device, torch.promote_types(x.dtype, like.dtype))
