"""The default's smoothing: M = (Σ₁ + βI)⁻¹ − γ (Σ₀ + βI)⁻¹, with one floor β under both spectra."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from ..core.threads import each
from ..metric import Mahalanobis, Reduction, Spectra
from ..metric.spectra import diagonalize
from . import recipe
from .folds import Out
from .pca import compact

#: Σ₁ and Σ₀ (2, K, K) of a part, without a lot.
Covariances = Callable[[int, Out], Tensor]


@dataclass(frozen=True)
class Shape:
    """The closed form's choices."""

    #: β over the mean eigenvalue of Σ₀.
    floor: float
    #: γ. Below 1, directions that the training rows do not span keep some weight.
    negative_weight: float
    #: Whether a row is scaled to length 1 under Σ₁ + βI, which evens out how close rows are to all.
    unit_length: bool

    def __str__(self) -> str:
        return (
            f"a floor of {self.floor:.2g} mean eigenvalues, a negative weight of "
            f"{self.negative_weight:.2g}{', rows of unit length' * self.unit_length}"
        )


class ClosedForms:
    """Metrics on reduced rows, of any shape and without any lot. Each is diagonalised once."""

    def __init__(self, moments: Covariances, reductions: Sequence[Reduction], like: Tensor) -> None:
        self._covariances, self.reductions, self._like = moments, reductions, like
        self._known: dict[Out, list[tuple[Tensor, Tensor, Tensor]]] = {}
        # One unit for all folds keeps their distances on the final metric's scale.
        self._units = [
            max(float(values[1].mean()), recipe.LEAST_UNIT * float(values[0].mean())) or 1.0
            for values, _, _ in self._diagonal(None)
        ]

    def floors(self, shape: Shape) -> list[float]:
        """β for each part."""
        return [shape.floor * unit for unit in self._units]

    def metric(self, shape: Shape, out: Out, form: str) -> Mahalanobis:
        parts = zip(self._diagonal(out), self.floors(shape), self.reductions, strict=True)
        spectra = [
            Spectra(
                vectors,
                (values + floor).log(),
                (tail + floor).log() if reduction.sketch_width else None,
                values.new_zeros(()) if shape.unit_length else None,
                values.new_full((), shape.negative_weight),
                extra=reduction.sketch_width,
                joint_axes=reduction.rank,
            )
            for (values, vectors, tail), floor, reduction in parts
        ]
        for part in spectra:
            part.orthonormalize = False
        return Mahalanobis.of(spectra, form).requires_grad_(False)

    def _diagonal(self, out: Out) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Per part: eigenvalues, eigenvectors, and the mean eigenvalue outside the components."""

        def diagonal(part: int) -> tuple[Tensor, Tensor, Tensor]:
            covariances, reduction = self._covariances(part, out), self.reductions[part]
            k, dtype = reduction.rank, self._like.dtype
            sketched = covariances.diagonal(0, 1, 2)[:, k:].mean(1).clamp_min(0)
            tail = sketched * reduction.sketch_width / max(reduction.width - k, 1)
            return *diagonalize(covariances[:, :k, :k], dtype), tail.to(dtype)

        if out not in self._known:
            self._known[out] = each(diagonal, range(len(self.reductions)), self._like.device)
        return self._known[out]


def finish(metric: Mahalanobis) -> Mahalanobis:
    """Make a candidate fit to be saved and trained: compact, and valid under any optimiser."""
    for spectra in metric.spectra:
        spectra.eigenvectors.data = compact(spectra.eigenvectors.detach().clone())
        spectra.orthonormalize = True
        if metric.form != "indefinite":
            weights = spectra.factor(False, narrow=True).weights[: spectra.joint_axes]
            spectra.joint_axes = max(int((weights > recipe.NO_WEIGHT).sum()), 1)
    return metric.requires_grad_()
