"""The methods that choose nothing: euclidean, kiss, mce-paper and xqda."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..core.embedding import Embedding
from ..core.parts import Part, outer_blocks
from ..evaluation.thresholds import Calibration
from . import settings as defaults
from .criterion import descend, mce_criterion
from .folds import Fold, identity_folds, sample_rows
from .pairs import PairLabels, pair_covariances, second_moment
from .pca import MAX_SIDE, fit_normalization, fit_projection
from .problem import Fit, Labelled, seeded
from .reduction import Reduction
from .settings import FitReport, Settings
from .smoothing import Whitening, kept_directions
from .spectra import Spectra, embedding, project
from .strangers import Embedder, calibrate_folds

XQDA_RIDGE = 0.001
#: Rows per step of the paper's algorithm; with fewer in all, every step sees every row.
PAPER_BATCH = 2048


def fit_baseline(data: Labelled, settings: Settings, parts: Sequence[Part] | None) -> Fit:
    """All columns get one metric, as published. Only XQDA normalises the declared blocks."""
    method, generator = settings.method, seeded(settings.seed)
    natural = "indefinite" if method in ("kiss", "mce-paper") else "psd"
    form = natural if settings.form == "auto" else settings.form
    reduction = baseline_reduction(data.features, settings, parts)

    def recipe(x: Tensor, labels: PairLabels, report: FitReport) -> tuple[Spectra, Tensor | None]:
        """Spectra for reduced rows, and a matrix (K, K') to apply first if they need one."""
        if method == "euclidean":
            return Spectra.isotropic(x, x.shape[1], 0), None
        if method == "xqda":
            return _xqda(x, labels, len(reduction.blocks))
        if method == "kiss":
            spectra = kiss_spectra(*pair_covariances(x, replace(labels, across=False))).to(x.dtype)
        else:
            spectra = _algorithm_one(x, labels, settings, generator, report)
        return spectra if form == "indefinite" else spectra.shared(), None

    x = data.features if reduction.mean is None else reduction.in_blocks(data.features)
    report = FitReport(method, form, ranks=[x.shape[1]])
    spectra, matrix = recipe(x, data.labels, report)
    if matrix is not None:
        reduction.mixing = matrix.T.contiguous()
        report.ranks = [matrix.shape[1]]

    def refit(fold: Fold) -> Embedder:
        spectra, matrix = recipe(x[fold.train], fold.train_labels, FitReport(method))
        return partial(_embed, x if matrix is None else x @ matrix, spectra, form)

    def calibrate(rate: float) -> Calibration | None:
        folds = identity_folds(data.labels, generator)
        trend = None if method == "euclidean" else refit
        return calibrate_folds(folds, [refit(fold) for fold in folds], trend, generator, rate)

    return Fit([reduction], [spectra], report, calibrate)


def baseline_reduction(x: Tensor, settings: Settings, parts: Sequence[Part] | None) -> Reduction:
    whole = [(0, x.shape[1])]
    if settings.method == "euclidean" and settings.pca is None:
        return Reduction(whole)
    declared = outer_blocks(parts) if parts and settings.method == "xqda" else None
    reduction = fit_normalization(x, declared or whole, unit_blocks=declared is not None)
    rank = settings.pca or (MAX_SIDE // 2 if settings.method == "xqda" else defaults.PAPER_PCA)
    if rank < reduction.width or len(x) <= reduction.width:
        fit_projection(reduction, x, rank, seeded(settings.seed))
    return reduction


def kiss_spectra(same: Tensor, different: Tensor, rank: int | None = None) -> Spectra:
    """Diagonalise both covariances; past `rank`, eigenvalues become their mean (11, 12)."""
    values, vectors = torch.linalg.eigh(torch.stack([same, different]))
    # With fewer pairs than dimensions an eigenvalue is zero, and its inverse would not be finite.
    values = values.flip(1).clamp_min(1e-7 * values.mean().clamp_min(1e-30))
    rank = min(rank or len(same), len(same))
    tail = values[:, rank:].mean(1).log() if rank < len(same) else None
    return Spectra(vectors.flip(2)[:, :, :rank], values[:, :rank].log(), tail)


def _embed(x: Tensor, spectra: Spectra, form: str, rows: Tensor) -> Embedding:
    basis, weights = spectra.factor()
    return embedding(project(x[rows], basis, spectra.log_tail is not None), weights, form)


def _algorithm_one(
    x: Tensor, labels: PairLabels, settings: Settings, generator: torch.Generator, report: FitReport
) -> Spectra:
    """Estimate, smooth, then descend on all φ and θ, on the rows that gave the estimates."""
    labels = replace(labels, across=False)
    same, _ = pair_covariances(x, labels)
    different = _random_negatives(x, labels, int(labels.partners.sum()) // 2, generator)
    spectra = kiss_spectra(same, different, settings.rank or defaults.PAPER_RANK).to(x.dtype)

    def loss() -> Tensor:
        rows = sample_rows(labels, PAPER_BATCH, generator)
        z = _embed(x, spectra, "indefinite", rows)
        xi = settings.xi or defaults.PAPER_XI
        return mce_criterion(z.distances(z), *labels[rows].masks(), xi)

    steps = defaults.PAPER_STEPS if settings.steps is None else settings.steps
    optimizer = torch.optim.SGD(spectra.parameters(), settings.lr or defaults.PAPER_LR)
    report.losses = [float(value) for value in descend(optimizer, loss, steps)]
    optimizer.zero_grad()
    if not all(p.isfinite().all() for p in (*spectra.parameters(), spectra.factor()[1])):
        raise ValueError("the paper's gradient steps diverged: lower lr or xi")
    report.spectrum_steps = report.eigenvector_steps = steps
    report.notes.append(f"Algorithm 1 with k = {spectra.eigenvectors.shape[2]} and {steps} steps.")
    return spectra


def _random_negatives(
    x: Tensor, labels: PairLabels, count: int, generator: torch.Generator
) -> Tensor:
    """Σ₀ from `count` random different-person pairs."""
    ordered, order = labels.ids.sort(stable=True)
    start = torch.searchsorted(ordered, ordered)
    size = torch.searchsorted(ordered, ordered, right=True) - start
    total = x.new_zeros((x.shape[1], x.shape[1]), dtype=torch.float64)
    for done in range(0, count, 1 << 16):
        draws = torch.randint(1 << 40, (2, min(1 << 16, count - done)), generator=generator)
        first, step = draws[0].to(x.device) % len(x), draws[1].to(x.device)
        second = (start[first] + size[first] + step % (len(x) - size[first])) % len(x)
        total += second_moment(x[order[first]] - x[order[second]]) * len(first)
    return total / count


def _xqda(x: Tensor, labels: PairLabels, blocks: int) -> tuple[Spectra, Tensor]:
    """The generalised eigenvectors of (Σ₀, Σ₁ + λI) with eigenvalue e > 1, weighted by 1 − 1/e."""
    # λ is the published one for blocks of unit length, and follows the scale of any others.
    ridge = XQDA_RIDGE * float(x.square().sum(1).mean()) / blocks
    whitening = Whitening.of(*pair_covariances(x, labels), ridge, x.dtype, floor_both=False)
    ratios = whitening.ratios[kept_directions(whitening.ratios.log(), "psd")].clamp_min(1.001)
    identity = torch.eye(len(ratios), dtype=x.dtype, device=x.device)
    spectra = Spectra.from_weights(identity, 1 - 1 / ratios, 1 / ratios)
    return spectra, whitening.matrix[:, : len(ratios)]
