"""The parameters of two Gaussians, and the signed factor that every use of them derives from."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..core.embedding import Embedding
from ..core.precision import at_least_float32, inner


class Spectra(nn.Module):
    """Eigenvectors φ and log-eigenvalues θ, λ = exp(θ), of Σ₁ (index 0) and Σ₀ (index 1).

    `eigenvectors` is (2, K, k), or (1, K, k) if both covariances share them; it is orthonormalised
    on use. `log_eigenvalues` is (2, k). `log_tail` (2,) holds log β for the other K − k directions;
    it is None if there are none, or if both covariances agree there, so that they cancel.
    """

    def __init__(
        self, eigenvectors: Tensor, log_eigenvalues: Tensor, log_tail: Tensor | None = None
    ) -> None:
        super().__init__()
        self.eigenvectors = nn.Parameter(eigenvectors.contiguous())
        self.log_eigenvalues = nn.Parameter(log_eigenvalues.contiguous())
        self.log_tail = None if log_tail is None else nn.Parameter(log_tail.contiguous())

    @classmethod
    def from_weights(
        cls, directions: Tensor, weights: Tensor, product: Tensor, tail: Tensor | None = None
    ) -> "Spectra":
        """Directions (K, k) whose two precisions differ by `weights` and multiply to `product`."""

        def logs(weights: Tensor, product: Tensor) -> Tensor:
            half = torch.asinh(weights / (2 * product.sqrt()))
            return torch.stack([-half, half]) - product.log() / 2

        log_tail = None if tail is None else logs(tail, tail.square().clamp_min(1e-20))
        return cls(directions[None], logs(weights, product), log_tail)

    @classmethod
    def isotropic(cls, like: Tensor, width: int, rank: int, slope: float = 0.0) -> "Spectra":
        """The Euclidean distance, or with a slope one that slightly favours the first columns."""
        weights = 1 + slope * torch.linspace(1, 0, rank).to(like)
        directions = torch.eye(width, rank, dtype=like.dtype, device=like.device)
        tail = like.new_ones(()) if rank < width else None
        return cls.from_weights(directions, weights, torch.ones_like(weights), tail)

    def basis(self) -> Tensor:
        """The orthonormal eigenvectors, shaped like `eigenvectors`."""
        q, r = torch.linalg.qr(at_least_float32(self.eigenvectors))
        return q * torch.where(r.diagonal(0, 1, 2) < 0, -1, 1)[:, None]

    def eigenvalues(self) -> Tensor:
        return self.log_eigenvalues.exp()

    def factor(self) -> tuple[Tensor, Tensor]:
        """Equation 13 as weighted squares: the basis, and a weight per column of `project`."""
        basis = self.basis()
        precision = torch.exp(-at_least_float32(self.log_eigenvalues))
        tail = None if self.log_tail is None else torch.exp(-at_least_float32(self.log_tail))
        if len(basis) == 1:
            weights = [precision[0] - precision[1]]
        else:
            excess = precision if tail is None else precision - tail[:, None]
            weights = [excess[0], -excess[1]]
        if tail is not None:
            weights.append((tail[0] - tail[1]).expand(basis.shape[1]))
        return basis, torch.cat(weights)

    @torch.no_grad()
    def shared(self) -> "Spectra":
        """The same metric with both spectra on M's eigenvectors, as the psd forms need."""
        basis, weights = (x.double() for x in self.factor())
        identity = torch.eye(basis.shape[1], dtype=basis.dtype, device=basis.device)
        columns = project(identity, basis, self.log_tail is not None)
        values, directions = torch.linalg.eigh((columns * weights) @ columns.T)
        size = values.abs().mean().square().clamp_min(1e-30).expand_as(values)
        result = Spectra.from_weights(directions.flip(1), values.flip(0), size)
        return result.to(self.eigenvectors.dtype)

    def extra_repr(self) -> str:
        count, width, rank = self.eigenvectors.shape
        return f"width={width}, rank={rank}, shared={count == 1}, tail={self.log_tail is not None}"


def project(y: Tensor, basis: Tensor, tail: bool) -> Tensor:
    """Rows y (N, K) along each basis, then the columns that carry the tail."""
    if not basis.shape[2]:
        return y
    basis = basis.to(y.dtype)
    columns = [inner(y, directions.T) for directions in basis.unbind(0)]
    if tail:
        columns.append(y - columns[0] @ basis[0].T if len(columns) == 1 else y)
    return join(columns)


def embedding(vectors: Tensor, weights: Tensor, form: str) -> Embedding:
    """Apply a form to projected rows (N, R) and their signed weights (R,)."""
    weights = weights.to(vectors.dtype)
    if form == "indefinite":
        return Embedding(vectors, weights)
    kept = weights > 0
    # The inner `where` keeps the root's gradient finite in the dropped directions.
    vectors = vectors * torch.where(kept, torch.where(kept, weights, 1).sqrt(), 0)
    return Embedding(unit_rows(vectors) if form == "cosine" else vectors)


def unit_rows(x: Tensor) -> Tensor:
    """Rows scaled to length 1. A zero row stays zero, with a finite gradient."""
    norms = torch.linalg.vector_norm(x, dim=1, keepdim=True)
    return x / torch.where(norms > 0, norms, 1)


def join(columns: Sequence[Tensor]) -> Tensor:
    return columns[0] if len(columns) == 1 else torch.cat(list(columns), 1)
