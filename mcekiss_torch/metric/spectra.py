"""The parameters of the two Gaussians, and the distance that they define (equation 13)."""

import torch
from torch import Tensor, nn

from ..core.precision import at_least_float32, inner
from ..core.tensors import join

#: Parts equal ratios of variance, so that every machine finds the same joint axes.
TIE_BREAK = 1e-8


class Factor(nn.Module):
    """A distance as weighted squares of columns: δ(d) = Σ weights · project(d)².

    `axes` are one or two matrices (K, k) to project on. `extra` columns past K pass through.
    With `lengths`, a row's columns are first divided by the root of Σ lengths · columns².
    With `remainder`, K more columns carry the directions that the axes leave out.
    """

    axes: Tensor
    weights: Tensor
    lengths: Tensor | None

    def __init__(self, remainder: bool, extra: int, **buffers: Tensor | None) -> None:
        super().__init__()
        self.remainder, self.extra = remainder, extra
        self._buffers.update(buffers)

    def project(self, y: Tensor, scaled: bool = True) -> Tensor:
        axes = self.axes.to(y.dtype)
        if not axes.shape[2]:
            return y
        inside, outside = y[:, : axes.shape[1]], y[:, axes.shape[1] :]
        columns = [inner(inside, matrix.T) for matrix in axes.unbind(0)]
        if self.remainder:
            columns.append(inside - columns[0] @ axes[0].T if len(axes) == 1 else inside)
        z = join([*columns, outside] if outside.shape[1] else columns)
        if self.lengths is None:
            return z
        squares = z.square() @ self.lengths.to(y.dtype)[:, None]
        z = z[:, z.shape[1] - self.weights.shape[0] :]  # Earlier columns serve the length alone.
        return z * (squares + (squares == 0)).rsqrt() if scaled else z


class Spectra(nn.Module):
    """δ = q₁ − γq₀, from eigenvectors φ and log-eigenvalues θ of Σ₁ (index 0) and Σ₀ (index 1).

    `eigenvectors` is (2, K, k), or (1, K, k) if both covariances share them; it is orthonormalised
    on use. `log_eigenvalues` is (2, k). `log_tail` (2,) holds log β for all other directions: the
    K − k that are smoothed, and `extra` columns past K. It is None if there are none.
    With `log_length`, rows are first scaled to that length under q₁. γ is `negative_weight`, or 1.
    `joint_axes` says that k = K, and how many axes of the joint diagonalisation to keep.
    """

    negative_weight: Tensor | None

    def __init__(
        self,
        eigenvectors: Tensor,
        log_eigenvalues: Tensor,
        log_tail: Tensor | None = None,
        log_length: Tensor | None = None,
        negative_weight: Tensor | None = None,
        extra: int = 0,
        joint_axes: int | None = None,
    ) -> None:
        super().__init__()
        self.eigenvectors = nn.Parameter(eigenvectors.contiguous())
        self.log_eigenvalues = nn.Parameter(log_eigenvalues.contiguous())
        self.log_tail = None if log_tail is None else nn.Parameter(log_tail.contiguous())
        self.log_length = None if log_length is None else nn.Parameter(log_length)
        self.register_buffer("negative_weight", negative_weight)
        self.extra, self.joint_axes = extra, joint_axes
        #: A fit clears this while it keeps the eigenvectors valid by itself.
        self.orthonormalize = True
        self._remembered: tuple[object, list[Tensor], Factor] | None = None

    @classmethod
    def isotropic(cls, like: Tensor, width: int, rank: int, slope: float = 0.0) -> Spectra:
        """The Euclidean distance, or with a slope one that slightly favours the first columns."""
        variances = torch.tensor([[0.5], [1.0]]).to(like)
        weights = 1 + slope * torch.linspace(1, 0, rank).to(like)
        directions = torch.eye(width, rank, dtype=like.dtype, device=like.device)
        tail = variances[:, 0].log() if rank < width else None
        return cls(directions[None], (variances / weights).log(), tail)

    def settings(self) -> dict[str, int | None]:
        return {"extra": self.extra, "joint_axes": self.joint_axes}

    def eigenvalues(self) -> Tensor:
        return self.log_eigenvalues.exp()

    def basis(self, exact: bool = False) -> Tensor:
        """The orthonormal eigenvectors, shaped like `eigenvectors`; in float64 if `exact`."""
        vectors = self.eigenvectors.double() if exact else at_least_float32(self.eigenvectors)
        if not self.orthonormalize:
            return vectors
        q, r = torch.linalg.qr(vectors)
        return q * torch.where(r.diagonal(0, 1, 2) < 0, -1, 1)[:, None]

    def factor(self, positive: bool, narrow: bool = False) -> Factor:
        """`positive` is for the psd forms. `narrow` spends time to halve the indefinite width."""
        if self.joint_axes is None:
            return self._separate()
        positive = positive or self.joint_axes < self.eigenvectors.shape[1]
        if not positive and not narrow:
            return self._separate()
        if torch.is_grad_enabled():
            return self._joint(positive)
        state = [*self.parameters(), *self.buffers()]
        known, kind = self._remembered, (positive, self.joint_axes)
        if not known or known[0] != kind or not all(map(_equal, known[1], state, strict=False)):
            with torch.inference_mode(False), torch.no_grad():
                known = kind, [t.clone() for t in state], self._joint(positive)
            self._remembered = known
        return known[2]

    def __getstate__(self) -> dict[str, object]:
        return {**super().__getstate__(), "_remembered": None}

    def extra_repr(self) -> str:
        count, width, rank = self.eigenvectors.shape
        return f"width={width}, rank={rank}, shared={count == 1}, tail={self.log_tail is not None}"

    def _separate(self) -> Factor:
        """Equation 13 as it stands: each Gaussian's precisions, along its own eigenvectors."""
        basis, tail = self.basis(), self._tail()
        count, width, rank = basis.shape
        precisions = torch.exp(-at_least_float32(self.log_eigenvalues))
        remainder = self.log_tail is not None and rank < width
        if count == 2:
            excess = precisions - tail if remainder else precisions
            precisions = torch.block_diag(excess[:1], excess[1:])
        same, different = torch.cat([precisions, tail.expand(2, width * remainder + self.extra)], 1)
        weights = same - self._gamma() * different
        return Factor(
            remainder, self.extra, axes=basis, weights=weights, lengths=self._lengths(same)
        )

    def _joint(self, positive: bool) -> Factor:
        """Axes along which q₁ is the plain squared length, and q₀ is diagonal."""
        same, different = (
            self.basis(exact=True) * (self.log_eigenvalues.double() / -2).exp()[:, None]
        )
        relative = torch.linalg.solve_ex(same, different).result
        order = torch.arange(1, len(same) + 1, dtype=same.dtype, device=same.device)
        contrast = torch.diag(1 - TIE_BREAK * order / len(order))
        contrast = contrast - self._gamma() * relative @ relative.T
        weights, rotation = (x.flip(-1) for x in torch.linalg.eigh(contrast.detach()))
        rotation = rotation * torch.where(order.sin() @ rotation < 0, -1, 1)
        axes, lengths = same @ rotation, torch.ones_like(weights)
        if positive:
            axes = axes @ _positive_root(contrast, weights, rotation, self.joint_axes or 0)
            weights = lengths[: self.joint_axes]
            if self.log_length is not None:
                axes, lengths = torch.cat([same, axes], 1), torch.cat([lengths, 0 * weights])
        tail = self._tail().expand(2, self.extra)
        weights = torch.cat([weights.to(tail), tail[0] - self._gamma() * tail[1]])
        lengths = torch.cat([lengths.to(tail), tail[0]])
        return Factor(
            False,
            self.extra,
            axes=axes[None].to(tail),
            weights=weights,
            lengths=self._lengths(lengths),
        )

    def _tail(self) -> Tensor:
        """1 / β of both Gaussians: (2, 1)."""
        logs = self.log_eigenvalues.new_zeros(2) if self.log_tail is None else self.log_tail
        return torch.exp(-at_least_float32(logs))[:, None]

    def _gamma(self) -> Tensor | float:
        return 1.0 if self.negative_weight is None else self.negative_weight

    def _lengths(self, precisions: Tensor) -> Tensor | None:
        return None if self.log_length is None else precisions * torch.exp(-2 * self.log_length)


def _positive_root(matrix: Tensor, values: Tensor, vectors: Tensor, count: int) -> Tensor:
    """The first columns of the root of a matrix's positive part, in its eigenvectors' basis.

    The gradient of `eigh` divides by differences of eigenvalues, and smoothing makes many equal.
    The root's own gradient does not, so it is attached as a first-order term of value zero.
    """
    values = torch.cat([values[:count], values[count:].clamp_max(0)])
    roots = values.relu().sqrt()
    root = torch.diag(roots)[:, :count]
    if not matrix.requires_grad:
        return root

    def pairwise(x: Tensor) -> Tensor:
        return x[:, None] + x[:count]

    slopes = pairwise(values.relu()) / (pairwise(values.abs()) * pairwise(roots)).clamp_min(1e-30)
    return root + slopes * (vectors.T @ (matrix - matrix.detach()) @ vectors[:, :count])


def _equal(a: Tensor, b: Tensor) -> bool:
    return (a.device, a.dtype) == (b.device, b.dtype) and torch.equal(a, b)


def diagonalize(covariances: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Descending eigenvalues (2, K), none below zero, and eigenvectors (2, K, K), in `dtype`."""
    variances = covariances.diagonal(0, 1, 2)
    # Single precision is twice as fast, but loses eigenvalues below 1e-7 of the largest.
    single = covariances.shape[1] > 128 and bool((variances > 1e-4 * variances.max()).all())
    values, vectors = torch.linalg.eigh(covariances.to(dtype) if single else covariances)
    return values.flip(1).clamp_min(0).to(dtype), vectors.flip(2).to(dtype).contiguous()
