"""The learned candidate of the default fit: a metric per fold, improved stage by stage."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..core.progress import track
from ..metric import MCEKISS, FitReport, Reduction
from . import recipe, steps
from .closed_form import ClosedForms, Shape, finish
from .folds import Out, Survey, improves, precision
from .strangers import calibrate_folds
from .task import Task

_TIE_NOTE = (
    "They tie with the plain distance, as if they were few or a network was trained on them."
)


class Candidate:
    """`metrics` are the first folds', and `scores` the mean AP of each identity held out there."""

    metrics: list[MCEKISS]
    scores: Tensor

    def __init__(self, task: Task, survey: Survey, reductions: Sequence[Reduction]) -> None:
        self.task, self.settings, self.survey = task, task.settings, survey
        self.folds = list(survey.folds(task.sampled))
        self.closed = ClosedForms(survey.covariances, reductions, survey.features.dtype)
        self.form = "indefinite" if self.settings.form == "auto" else self.settings.form
        self.report = FitReport(self.settings.method, ranks=[r.rank for r in reductions])
        self.correction: Tensor | None = None
        scarcity = min(1.0, max(self.report.ranks) / (len(task.lots) - 1))
        self.shape = Shape(
            self.settings.floor or recipe.START_FLOOR * scarcity,
            max(0.0, 1 - recipe.TOO_FEW_FOR_NEGATIVES / task.identities),
            unit_length=max(r.width for r in reductions) >= recipe.WIDE_BLOCK,
        )

    def metric(self, out: Out = ()) -> MCEKISS:
        """Fitted without these lots, with the smoothing and the eigenvalues' steps so far."""
        metric = self.closed.metric(self.shape, out, self.form)
        if self.correction is None:
            return metric
        values = steps.corrected(metric, self.closed.floors(self.shape), self.correction)
        return steps.with_values(metric, values)

    def choose_smoothing(self, plain: Tensor) -> None:
        """Change one choice at a time, and only for a gain that stands above the folds' noise."""
        folds = self.folds

        @cache
        def scores(shape: Shape) -> Tensor:
            return precision(folds, (self.closed.metric(shape, f.out, self.form) for f in folds))

        def consider(name: str, values: Sequence[Any]) -> None:
            others, now = [replace(self.shape, **{name: v}) for v in values], scores(self.shape)
            better = [s for s in others if improves(scores(s), now, recipe.CLEAR_EVIDENCE)]
            self.shape = max(better, key=lambda s: float(scores(s).mean()), default=self.shape)

        # Few identities are easy to tell apart under any choice, and so are those that a network
        # was trained on. These flatter the plain distance, so easy folds never raise the floor.
        most, before = recipe.MOST_FLOOR, None
        for _ in range(recipe.MOST_STRETCHES):
            if scores(self.shape).mean() > recipe.EASY:
                folds, most = [fold.stretched(recipe.STRETCH) for fold in folds], self.shape.floor
                scores.cache_clear()
        while self.shape != before:
            before = self.shape
            consider("unit_length", (True, False))
            gamma = before.negative_weight
            consider("negative_weight", [gamma * factor for factor in recipe.NEGATIVE_FACTORS])
            if self.settings.floor is None:
                floors = [before.floor * factor for factor in recipe.FLOOR_FACTORS]
                consider("floor", [x for x in floors if recipe.LEAST_FLOOR <= x <= most])
        if folds is not self.folds:
            folds = self.folds
            scores.cache_clear()
        self.tied = bool(abs(scores(self.shape).mean() - plain.mean()) < recipe.TIE)
        mild = replace(self.shape, negative_weight=recipe.MILDER * self.shape.negative_weight)
        if self.tied and not improves(scores(self.shape), scores(mild), recipe.CLEAR_EVIDENCE):
            self.shape = mild
        self.metrics, self.scores = [self.metric(fold.out) for fold in folds], scores(self.shape)
        self.report.held_out["closed form"] = float(self.scores.mean())
        judges = (
            f"{len(folds)} folds of held-out identities" if folds[0].out else "the training rows"
        )
        judges = "the validation" if self.survey.validation else judges
        self.report.notes += [f"Chosen on {judges}: {self.shape}.", *[_TIE_NOTE] * self.tied]

    def train_eigenvalues(self) -> None:
        count = min(recipe.VALUE_STEPS, self.settings.steps or recipe.VALUE_STEPS)
        floors = self.closed.floors(self.shape)
        self.correction, losses = steps.train_eigenvalues(self.folds, self.metrics, floors, count)
        metrics = [self.metric(fold.out) for fold in self.folds]
        if self._keeps("spectra", count, metrics, precision(self.folds, metrics)):
            self.report.spectrum_steps, self.report.losses = count, losses
        else:
            self.correction = None

    def train_eigenvectors(self) -> None:
        """Find on the first folds how many steps help. `final` takes them on all the rows."""
        needed = max(recipe.LEAST_VECTOR_ROWS, recipe.LEAST_ROWS_PER_RANK * max(self.report.ranks))
        if len(self.survey.labels) < needed:
            self.report.notes.append(f"Steps on the eigenvectors would need {needed:,} rows.")
            return
        judges = zip(self.metrics[: recipe.VECTOR_FOLDS], self.folds, strict=False)
        trainers = [self._trainer(metric, fold.out) for metric, fold in judges]
        limit = self.settings.steps or recipe.MOST_VECTOR_STEPS
        rounds = [(0, self.metrics, self.scores)]
        for done in track(range(0, limit, recipe.VECTOR_ROUND), "finding when to stop"):
            count = min(done + recipe.VECTOR_ROUND, limit)
            for trainer in trainers * (count - done):
                trainer.step()
            metrics = [trainer.metric() for trainer in trainers]
            scores = precision(self.folds, metrics)
            rounds.append((count, metrics, scores))
            if scores.mean() < rounds[-2][2][: len(scores)].mean() + recipe.LEAST_ROUND_GAIN:
                break
        count, metrics, scores = max(rounds[1:], key=lambda found: float(found[2].mean()))
        if self._keeps("eigenvectors", count, metrics, scores):
            self.report.eigenvector_steps = min(round(count * recipe.FINAL_STEPS), limit)

    def choose_form(self) -> None:
        """Plain vectors are preferred, unless they score worse than the indefinite form."""
        if self.settings.form != "auto":
            return
        psd = self.scores[:0]
        for fold, metric in zip(self.folds, self.metrics, strict=False):
            metric.form = "psd"
            psd = torch.cat([psd, fold.precision(metric)])
            if improves(self.scores[: len(psd)], psd, recipe.CLEAR_EVIDENCE):
                return
        if not improves(self.scores, psd):
            self.form, self.scores = "psd", psd

    def beats(self, plain: Tensor) -> bool:
        """Whether to trust this metric over a plain distance with these scores.

        Short of a clear gain, there must be a shape to learn: people vary in the same few ways.
        """
        plain = plain[: len(self.scores)]
        if self.survey.holds_out and improves(self.scores, plain, recipe.CLEAR_EVIDENCE):
            return True
        parts = enumerate(self.closed.reductions)
        uneven = max(self.survey.unevenness(*part) for part in parts) > recipe.UNEVEN
        return uneven and (self.tied or bool(self.scores.mean() > plain.mean()))

    def final(self) -> MCEKISS:
        """Apply the choices to all the training rows."""
        metric, report = self.metric(), self.report
        if count := report.eigenvector_steps:
            metric.form = "indefinite" if self.settings.form == "auto" else self.form
            trainer = self._trainer(metric, ())
            report.losses += [trainer.step() for _ in track(range(count), "training")]
            metric = steps.diagonalized(trainer.metric())
        for each in (metric, *self.metrics):
            each.form = self.form
        metric.calibration = calibrate_folds(self.survey, self.task.rate, self.metric, self.metrics)
        metric.report = replace(report, form=self.form, **vars(self.shape))
        return finish(metric)

    def _trainer(self, metric: MCEKISS, out: Out) -> steps.EigenvectorTrainer:
        floors = self.closed.floors(self.shape)
        return steps.EigenvectorTrainer(metric, floors, self.survey, out, self.settings.seed)

    def _keeps(self, what: str, count: int, metrics: list[MCEKISS], scores: Tensor) -> bool:
        before = self.scores[: len(scores)]
        helped = improves(scores, before, recipe.SOME_EVIDENCE * (what != "spectra"))
        self.report.notes.append(
            f"{count} steps on the {what} took held-out mAP from {before.mean():.1%} to "
            f"{scores.mean():.1%}, and are {'kept' if helped else 'dropped'}."
        )
        if helped:
            self.metrics, self.scores = metrics, scores
            self.report.held_out[what] = float(scores.mean())
        return helped
