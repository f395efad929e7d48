"""The smoothed closed form: M = (Σ₁ + βI)⁻¹ − γ (Σ₀ + βI)⁻¹, where both are diagonal."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ..core.embedding import Embedding
from ..core.precision import inner
from .reduction import Reduction, compact
from .settings import Shape
from .spectra import Spectra, embedding, join, unit_rows


@dataclass(frozen=True)
class Whitening:
    """A matrix W (K, K) with Wᵀ(Σ₁ + βI)W = I and Wᵀ(Σ₀ + βI)W = diag(ratios), descending."""

    matrix: Tensor
    ratios: Tensor
    beta: float
    #: How many dimensions the rows span.
    span: int = 1

    @classmethod
    def of(
        cls,
        same: Tensor,
        different: Tensor,
        beta: float,
        dtype: torch.dtype,
        floor_both: bool = True,
    ) -> "Whitening":
        # Single precision is enough while the floor bounds the condition number.
        work = dtype if float(same.trace()) < 2e4 * beta else torch.float64
        identity = torch.eye(len(same), dtype=work, device=same.device)
        root = torch.linalg.cholesky(same.to(work) + beta * identity)
        inverse = torch.linalg.solve_triangular(root, identity, upper=False)
        whitened = inner(inner(inverse, different.to(work) + beta * floor_both * identity), inverse)
        ratios, rotation = torch.linalg.eigh(whitened)
        matrix = inner(inverse.T, rotation.flip(1).T)
        return cls(matrix.to(dtype), ratios.flip(0).clamp_min(1e-12).to(dtype), beta)

    @cached_property
    def floor_share(self) -> Tensor:
        """How much of each direction's same-person variance is the floor's: (K,) in [0, 1]."""
        return self.beta * self.matrix.square().sum(0)


def smooth(
    covariances: tuple[Tensor, Tensor], rows: int, floor: float, dtype: torch.dtype
) -> Whitening:
    same, different = covariances
    span = min(len(same), rows - 1)
    mean = max(float(different.trace()), float(same.trace()) * 1e-2) / span
    return replace(Whitening.of(same, different, floor * mean or 1.0, dtype), span=span)


@dataclass(frozen=True)
class ClosedForm:
    """One whitening per part. Its directions are laid side by side, each part's then its tail."""

    parts: Sequence[Whitening]
    shape: Shape

    def whiten(self, coordinates: Sequence[Tensor], rows: Tensor) -> list[Tensor]:
        """Per part, the rows along its directions, then their sketched rest, or just its length."""
        result = []
        for part, x in zip(self.parts, coordinates, strict=True):
            known, rest = x[rows, : len(part.ratios)], x[rows, len(part.ratios) :]
            y = inner(known, part.matrix.T)
            if rest.shape[1]:
                rest = rest if self.shape.has_tail else rest.norm(dim=1, keepdim=True)
                y = torch.cat([y, rest / part.beta**0.5], 1)
            result.append(y)
        return result

    @cached_property
    def _traits(self) -> tuple[Tensor, Tensor, Tensor]:
        """Per direction: its ratio, its part, and what a correction of its weight may depend on."""
        one = self.parts[0].ratios.new_ones(1)
        ratios = torch.cat([x for part in self.parts for x in (part.ratios, one)])
        shares = torch.cat([x for part in self.parts for x in (part.floor_share, one)])
        sizes = torch.tensor([len(part.ratios) + 1 for part in self.parts], device=one.device)
        logs = ratios.log()
        traits = [torch.ones_like(logs), logs.clamp(0, 5), logs.clamp(-5, 0), logs < 0, 1 - shares]
        return ratios, torch.repeat_interleave(sizes), torch.stack(traits, 1)

    def no_correction(self) -> Tensor:
        """Six numbers that all parts share, then each part's offsets from them."""
        return self.parts[0].ratios.new_zeros((1 + len(self.parts), 6))

    def weights(self, correction: Tensor | None = None) -> list[Tensor]:
        """Per part, 1/λ₁ − γ/λ₀ for each direction and last for the tail."""
        ratios, part, traits = self._traits
        contrast, tail = 1 - 1 / ratios, (1 - self.shape.negative_weight) / ratios
        if correction is not None:
            own = (correction[0] + correction[1:]).index_select(0, part)
            contrast = contrast * (own[:, :5] * traits).sum(1).exp()
            tail = tail * (own[:, 0] + own[:, 5]).exp()
        # Whitened rows grow with the span. Dividing by it keeps folds on the final scale.
        span = 1 if self.shape.unit_length else max(part.span for part in self.parts)
        return list(((contrast + tail) / span).split([len(part.ratios) + 1 for part in self.parts]))

    def scaled(self, whitened: Sequence[Tensor]) -> Tensor:
        return join([unit_rows(y) if self.shape.unit_length else y for y in whitened])

    def embed(self, whitened: Sequence[Tensor], weights: Sequence[Tensor]) -> Embedding:
        return embedding(self.scaled(whitened), spread(weights, whitened), self.shape.form)

    def install(self, reductions: Sequence[Reduction], weights: Sequence[Tensor]) -> list[Spectra]:
        """Have the reductions whiten, and return the weights as parameters."""
        result = []
        for part, reduction, w in zip(self.parts, reductions, weights, strict=True):
            reduction.mixing, reduction.unit_output = compact(part.matrix.T), self.shape.unit_length
            if reduction.rest_scale is not None:
                reduction.rest_scale = reduction.rest_scale / part.beta**0.5
            if not self.shape.has_tail:
                reduction.signs = reduction.leak = None
            size, tail = reduction.rank, None if reduction.leak is None else w[-1]
            directions = torch.eye(
                size + reduction.rest_width, size, dtype=w.dtype, device=w.device
            )
            kept = kept_directions(w[:-1], self.shape.form) if tail is None else slice(None)
            product = self.shape.negative_weight / part.ratios * w.abs().max().clamp_min(1e-10) ** 2
            result.append(
                Spectra.from_weights(directions[:, kept], w[:-1][kept], product[kept], tail)
            )
        return result


def spread(weights: Sequence[Tensor], whitened: Sequence[Tensor]) -> Tensor:
    """One weight per column: each part's last weight is repeated over its sketch."""
    pieces = []
    for w, y in zip(weights, whitened, strict=True):
        pieces += [w[:-1], w[-1].expand(y.shape[1] - len(w) + 1)]
    return torch.cat(pieces)


def kept_directions(weights: Tensor, form: str) -> slice:
    """The leading directions that carry weight; in the psd forms the rest can be left out."""
    if form == "indefinite":
        return slice(None)
    carrying = (weights > 1e-5 * weights.abs().max()).nonzero()
    return slice(0, int(carrying[-1]) + 1 if len(carrying) else 1)
