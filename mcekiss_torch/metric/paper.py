"""The paper's Algorithm 1. Equation numbers are the paper's."""

from collections.abc import Iterable

import torch
from torch import Tensor, dtype

from ..core.pairs import PairLabels
from .loss import mce_terms
from .module import Mahalanobis
from .spectra import Spectra, diagonalize

#: Training rows (N, K) for one step.
Batch = tuple[Tensor, PairLabels]


def algorithm_one(
    covariances: Tensor, k: int | None, batches: Iterable[Batch], xi: float, lr: float, dtype: dtype
) -> tuple[Mahalanobis, list[float]]:
    """The metric and its losses, from Σ₁ and Σ₀ (2, K, K) and a batch for each step.

    With no batches this is smoothed KISS, and with no k either it is KISS.
    """
    metric, losses = Mahalanobis.of([smooth(covariances, k, dtype)], "indefinite"), []
    for rows, labels in batches:
        positive, negative = (mask.to(rows.device) for mask in labels.masks())
        with torch.enable_grad():
            loss = mce_terms(metric(rows), positive, negative, xi).mean()  # (13) to (18)
        parameters = list(metric.parameters())  # every φ, and θ = log λ (23, 24)
        for value, slope in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
            value.data -= lr * slope
        losses.append(loss.item())
    return metric, losses


def smooth(covariances: Tensor, k: int | None, dtype: torch.dtype) -> Spectra:
    """Diagonalise both covariances; past the first k, eigenvalues become their mean (11, 12)."""
    values, vectors = diagonalize(covariances, dtype)
    # With fewer pairs than dimensions an eigenvalue is zero, and its inverse would not be finite.
    values = values.clamp_min(1e-7 * values.mean().clamp_min(1e-30))
    tail = values[:, k:].mean(1).log() if k and k < values.shape[1] else None
    return Spectra(vectors[:, :, :k], values[:, :k].log(), tail)


def on_shared_axes(spectra: Spectra) -> Spectra:
    """The same distance on the eigenvectors of M, where psd forms drop the negative ones (8)."""
    basis, precisions = spectra.basis().double(), spectra.log_eigenvalues.double().neg().exp()
    matrices = basis * precisions[:, None] @ basis.mT
    if spectra.log_tail is not None:
        others = torch.eye(basis.shape[1]).to(basis) - basis @ basis.mT
        matrices += others / spectra.log_tail.exp()[:, None, None]
    axes = torch.linalg.eigh(matrices[0] - matrices[1]).eigenvectors.flip(1)
    along = (matrices @ axes * axes).sum(1)
    return Spectra(axes[None], -along.log()).to(spectra.eigenvectors.dtype)
