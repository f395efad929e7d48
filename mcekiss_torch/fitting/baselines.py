"""The methods that choose nothing. All columns get one metric, as published."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..core.pairs import PairLabels
from ..core.parts import Part, Span, outer_blocks, plain_blocks
from ..data.rows import tensor_rows
from ..metric import FitReport, Mahalanobis, Reduction, Settings, Spectra
from ..metric.paper import Batch, algorithm_one, on_shared_axes
from ..metric.spectra import diagonalize
from ..metric.statistics import second_moment
from . import recipe
from .closed_form import finish
from .folds import Out, Survey, seeded, some_rows
from .narrowing import narrow
from .pca import fit_normalization, fit_projection
from .rehearsal import rehearse
from .task import Task

PAPER_METHODS = ("kiss", "mce-paper")
#: The plain distances, and each one's form unless another is asked for.
PLAIN_FORMS = {"cosine": "cosine", "euclidean": "psd"}


def fit_baseline(task: Task, parts: Sequence[Part] | None) -> Mahalanobis:
    settings, method = task.settings, task.settings.method
    if method in PAPER_METHODS:
        return _fit_paper(task)
    survey, reduction = task.sample(), None
    if settings.pca or method == "xqda":
        rank = settings.pca or recipe.XQDA_PCA
        blocks = outer_blocks(parts) if parts and method == "xqda" else None
        reduction = task.rows.once(lambda: _pca(survey.features, rank, survey.device, blocks))
        survey = survey.reduced([reduction])  # This frees the raw rows before the long pass.
        survey = task.survey(survey, [reduction], balanced=False)

    def learn(out: Out) -> Mahalanobis:
        if method == "xqda":
            return _xqda(survey, out, settings.form, len(blocks or [0]))
        form = "cosine" if reduction and method == "cosine" else settings.form
        return plain_metric(
            method, survey.features, survey.device, form, None if reduction else parts
        )

    def solve() -> Mahalanobis:
        metrics = (narrow(learn(out), survey, out, settings.dims) for out in [None, *survey.outs()])
        metric = next(metrics)
        metric.report = FitReport(method, metric.form, ranks=[metric.width or 0])
        return rehearse(metric, task.rate, survey, metrics)

    metric = task.rows.once(solve)
    metric.reductions[0] = reduction or metric.reductions[0]
    return metric


def _fit_paper(task: Task) -> Mahalanobis:
    """Each fold has a PCA of its own: with no floor, rows that had shaped it would lie far out.

    It is narrower in step with the fold's pairs, so that its Σ₁ is no nearer to singular.
    """
    settings, sample, rank = task.settings, task.sample(), task.settings.pca or recipe.PAPER_PCA
    reduction = task.rows.once(lambda: _pca(sample.features, rank, sample.device, None))
    survey = task.survey(sample.reduced([reduction]), [reduction], balanced=False, across=False)

    def without(out: Out) -> Mahalanobis:
        x, labels = sample.features[rows := sample.training_rows(out)], sample.labels[rows]
        own = tensor_rows(x, (labels.ids, labels.cameras, labels.groups), task.rows.like)
        share = _differences(labels) / _differences(sample.labels)
        return _fit_paper(Task(own, replace(settings, pca=max(round(share * rank), 1)), None, None))

    def solve() -> Mahalanobis:
        metric = narrow(_from_pairs(survey, settings), survey, None, settings.dims)
        metric.reductions[0], metric.width = reduction, sample.features.shape[1]
        return rehearse(metric, task.rate, sample, map(without, sample.outs()))

    return task.rows.once(solve)


def _differences(labels: PairLabels) -> int:
    """The most independent directions that same-person pairs can span."""
    return len(labels) - len(labels.ids.unique())


def plain_metric(
    name: str, sample: Tensor, device: torch.device, form: str, parts: Sequence[Part] | None
) -> Mahalanobis:
    form = PLAIN_FORMS[name] if form == "auto" else form
    # Far from the origin, q² + g² − 2qg would lose the distance to rounding.
    reduction = fit_normalization(sample, plain_blocks(parts, sample.shape[1]), device)
    if "cosine" in (name, form):
        reduction = Reduction(reduction.blocks, form != "cosine", scale=reduction.scale)
    metric = Mahalanobis.of([Spectra.isotropic(sample[:0].to(device), reduction.width, 0)], form)
    metric.reductions[0], metric.width = reduction, sample.shape[1]
    return metric


def _pca(x: Tensor, rank: int, device: torch.device, blocks: Sequence[Span] | None) -> Reduction:
    """Of all the columns, or of the given blocks at unit length."""
    reduction = fit_normalization(x, blocks or [(0, x.shape[1])], device, bool(blocks))
    if rank < reduction.width or len(x) <= reduction.width:
        fit_projection(reduction, x, rank)
    return reduction


def paper_metric(
    covariances: Tensor, batches: Iterable[Batch], settings: Settings, dtype: torch.dtype
) -> Mahalanobis:
    k = None if settings.method == "kiss" else settings.rank or recipe.PAPER_RANK
    xi, lr = settings.xi or recipe.PAPER_XI, settings.lr or recipe.PAPER_LR
    metric, losses = algorithm_one(covariances, k, batches if k else (), xi, lr, dtype)
    (spectra,) = metric.spectra
    if losses and not all(
        t.isfinite().all() for t in (spectra.basis(), spectra.factor(False).weights)
    ):
        raise ValueError("the paper's gradient steps diverged: lower lr or xi")
    if settings.form not in ("auto", "indefinite"):
        metric = Mahalanobis.of([on_shared_axes(spectra)], settings.form)
    (width, kept), steps = spectra.eigenvectors.shape[1:], len(losses)
    notes = [f"Algorithm 1 with k = {kept} and {steps} steps."] * bool(k)
    metric.report = FitReport("", metric.form, ranks=[width], losses=losses, notes=notes)
    metric.report.spectrum_steps = metric.report.eigenvector_steps = steps
    return metric


def _from_pairs(survey: Survey, settings: Settings) -> Mahalanobis:
    x, labels = survey.features.to(survey.device), replace(survey.labels, across=False)
    covariances = survey.covariances(0)
    if settings.negatives is not None and settings.negatives != "all":
        count = settings.negatives * int(labels.partners.sum()) // 2
        covariances[1] = _random_negatives(x, labels, count, settings.seed)
    steps = range(recipe.PAPER_STEPS if settings.steps is None else settings.steps)
    draws = (some_rows(labels, recipe.PAPER_BATCH, settings.seed + step) for step in steps)
    return paper_metric(covariances, ((x[i], labels[i]) for i in draws), settings, x.dtype)


def _random_negatives(x: Tensor, labels: PairLabels, count: int, seed: int) -> Tensor:
    """Σ₀ from `count` random different-person pairs."""
    (ordered, order), generator = labels.ids.sort(stable=True), seeded(seed)
    start = torch.searchsorted(ordered, ordered)
    size = torch.searchsorted(ordered, ordered, right=True) - start
    total = x.new_zeros((x.shape[1], x.shape[1]), dtype=torch.float64)
    for done in range(0, count, 1 << 16):
        first, step = torch.randint(1 << 40, (2, min(1 << 16, count - done)), generator=generator)
        first = first % len(x)
        second = (start[first] + size[first] + step % (len(x) - size[first])) % len(x)
        total += second_moment(x[order[first]] - x[order[second]]) * len(first)
    return total / count


def _xqda(survey: Survey, out: Out, form: str, blocks: int) -> Mahalanobis:
    """The generalised eigenvectors of (Σ₀, Σ₁ + λI) with eigenvalue e > 1, weighted by 1 − 1/e."""
    x = survey.features
    # λ is the published one for blocks of unit length, and follows the scale of any others.
    ridge = recipe.XQDA_RIDGE * float(x.square().sum(1).mean()) / blocks
    values, vectors = diagonalize(survey.covariances(0, out), x.dtype)
    values = torch.stack([values[0] + ridge, values[1].clamp_min(recipe.XQDA_LEAST * ridge)])
    metric = finish(Mahalanobis.of([Spectra(vectors, values.log(), joint_axes=x.shape[1])], "psd"))
    metric.form = "psd" if form == "auto" else form
    return metric
