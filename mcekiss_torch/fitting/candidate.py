"""The learned candidate of the default fit: a metric per fold, improved stage by stage."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from ..core.progress import track
from ..metric import FitReport, Mahalanobis, Reduction
from . import recipe, steps
from .closed_form import ClosedForms, Shape, finish
from .folds import Out, Survey
from .marks import Marks, improves, marks_alone
from .narrowing import narrow
from .offsets import Search, make_cohort, offset_weights
from .rehearsal import rehearse
from .shapes import choose_shape
from .task import Task

_TIE_NOTE = (
    "They tie with the plain distance, as if they were few or a network was trained on them."
)


class Candidate:
    """`metrics` are the first folds', and `marks` say how well they search there."""

    metrics: list[Mahalanobis]
    marks: Marks

    def __init__(self, task: Task, survey: Survey, reductions: Sequence[Reduction]) -> None:
        self.task, self.settings, self.survey = task, task.settings, survey
        self.folds = list(survey.folds(task.sampled))
        self.closed = ClosedForms(survey.covariances, reductions, task.rows.like)
        self.cohorts = [make_cohort(survey, fold.out, reductions) for fold in self.folds]
        #: The other forms are slow to make, so they are tried last.
        self.form = "indefinite"
        self.report = FitReport(self.settings.method, ranks=[r.rank for r in reductions])
        #: Moves of the eigenvalues: before the steps on the eigenvectors, and after them.
        self.correction: Tensor | None = None
        self.reweighing: Tensor | None = None
        scarcity = min(1.0, max(self.report.ranks) / (len(task.lots) - 1))
        self.shape = Shape(
            self.settings.floor or recipe.START_FLOOR * scarcity,
            max(0.0, 1 - recipe.TOO_FEW_FOR_NEGATIVES / task.identities),
            unit_length=max(r.width for r in reductions) >= recipe.WIDE_BLOCK,
        )

    def metric(self, out: Out = None) -> Mahalanobis:
        """Fitted without this lot, with the smoothing and the eigenvalues' steps so far."""
        return self._corrected(self.closed.metric(self.shape, out, self.form), self.correction)

    def choose_smoothing(self, plain: Marks) -> None:
        folds, closed = self.folds, partial(self.closed.metric, form=self.form)
        self.shape = choose_shape(self.shape, closed, folds, self.cohorts, not self.settings.floor)
        mild = replace(self.shape, negative_weight=recipe.MILDER * self.shape.negative_weight)
        chosen = marks_alone(folds, (closed(self.shape, fold.out) for fold in folds))
        self.tied = bool(abs(chosen.mean() - plain.alone.mean()) < recipe.TIE)
        milder = (closed(mild, fold.out) for fold in folds)
        if self.tied and not improves(chosen, marks_alone(folds, milder), recipe.CLEAR_EVIDENCE):
            self.shape = mild
        self.metrics = [self.metric(fold.out) for fold in folds]
        self.marks = self._marks(self.metrics)
        self.report.held_out["closed form"] = float(self.marks.alone.mean())
        judges = f"{len(folds)} folds of held-out identities" if folds[1:] else "the training rows"
        judges = "the validation" if self.survey.validation else judges
        self.report.notes += [f"Chosen on {judges}: {self.shape}.", *[_TIE_NOTE] * self.tied]

    def train_eigenvalues(self) -> None:
        count = min(recipe.VALUE_STEPS, self.settings.steps or recipe.VALUE_STEPS)
        floors = self.closed.floors(self.shape)
        folds = [fold.alone for fold in self.folds]
        self.correction, losses = steps.train_eigenvalues(folds, self.metrics, floors, count)
        metrics = [self.metric(fold.out) for fold in self.folds]
        if self._keeps("spectra", count, metrics, self._marks(metrics)):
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
        rounds, before = [], self.marks.overall
        for done in track(range(0, limit, recipe.VECTOR_ROUND), "finding when to stop"):
            count = min(done + recipe.VECTOR_ROUND, limit)
            for trainer in trainers * (count - done):
                trainer.step()
            metrics = [trainer.metric() for trainer in trainers]
            rounds.append((count, metrics, marks := self._marks(metrics)))
            if marks.mean() < before[: len(marks.overall)].mean() + recipe.LEAST_ROUND_GAIN:
                break
            before = marks.overall
        count, metrics, marks = max(rounds, key=lambda found: found[2].mean())
        if len(self.closed.reductions) > 1:  # The steps have upset the parts' balance.
            folds = [fold.alone for fold in self.folds[: len(metrics)]]
            self.reweighing = steps.weigh_parts(folds, metrics)
            metrics = [self._corrected(metric, self.reweighing) for metric in metrics]
            marks = self._marks(metrics)
        if self._keeps("eigenvectors", count, metrics, marks):
            self.report.eigenvector_steps = min(round(count * recipe.FINAL_STEPS), limit)

    def choose_form(self) -> None:
        """Plain vectors are preferred, unless they score worse than the indefinite form."""
        if (wanted := self.settings.form) == self.form:
            return
        for metric in self.metrics:
            metric.form = form = "psd" if wanted == "auto" else wanted
        first = marks_alone(self.folds, self.metrics[:1])  # One fold may settle it.
        if wanted == "auto" and improves(self.marks.alone, first, recipe.CLEAR_EVIDENCE):
            return
        marks = self._marks(self.metrics)
        if wanted != "auto" or not improves(self.marks.overall, marks.overall):
            self.form, self.marks = form, marks

    def beats(self, plain: Marks) -> bool:
        """Whether to trust this metric over a plain distance with these marks.

        Short of a clear gain, there must be a shape to learn: people vary in the same few ways.
        """
        if improves(plain.overall, self.marks.overall, recipe.CLEAR_EVIDENCE):
            return False
        alone = self.marks.alone
        if self.survey.holds_out and improves(alone, plain.alone, recipe.CLEAR_EVIDENCE):
            return True
        parts = enumerate(self.closed.reductions)
        uneven = max(self.survey.unevenness(*part) for part in parts) > recipe.UNEVEN
        return uneven and (self.tied or improves(alone, plain.alone, errors=0))

    def final(self) -> Mahalanobis:
        """Apply the choices to all the training rows."""
        metric, report = self.metric(), self.report
        if dims := self.settings.dims:
            for own, fold in zip(self.metrics, self.folds, strict=False):
                own.form = self.form
                narrow(own, self.survey, fold.out, dims)
            self.marks = self._marks(self.metrics)  # Narrow vectors need other offsets.
        self.folds.clear()  # They have served, and the steps need the room.
        if count := report.eigenvector_steps:
            metric.form = "indefinite"
            trainer = self._trainer(metric, None)
            report.losses += [trainer.step() for _ in track(range(count), "training")]
            metric = steps.diagonalized(self._corrected(trainer.metric(), self.reweighing))
            del trainer
        # Only the first folds take steps on the eigenvectors. Leads differ little by them.
        outs = self.survey.outs()[len(self.metrics) :]
        others = [narrow(self.metric(out), self.survey, out, dims) for out in outs]
        cohorts = [make_cohort(self.survey, None, self.closed.reductions), *self.cohorts]
        for own, cohort in zip([metric, *self.metrics, *others], cohorts, strict=True):
            own.form, own.cohort, cohort.weights = self.form, cohort, self.marks.offset_weights
        metric.report = replace(report, form=self.form, **vars(self.shape))
        narrow(finish(metric), self.survey, None, dims)
        return rehearse(metric, self.task.rate, self.survey, self.metrics + others)

    def _corrected(self, metric: Mahalanobis, correction: Tensor | None) -> Mahalanobis:
        if correction is None:
            return metric
        values = steps.corrected(metric, self.closed.floors(self.shape), correction)
        return steps.with_values(metric, values)

    def _marks(self, metrics: Iterable[Mahalanobis]) -> Marks:
        """On as many folds as there are metrics."""
        searches = list(map(Search.of, self.folds, metrics, self.cohorts, strict=False))
        return Marks.of(searches, offset_weights(searches, self.cohorts[0].weights))

    def _trainer(self, metric: Mahalanobis, out: Out) -> steps.EigenvectorTrainer:
        floors = self.closed.floors(self.shape)
        return steps.EigenvectorTrainer(metric, floors, self.survey, out, self.settings.seed)

    def _keeps(self, what: str, count: int, metrics: list[Mahalanobis], marks: Marks) -> bool:
        before = self.marks.overall[: len(marks.overall)]
        helped = improves(marks.overall, before, recipe.SOME_EVIDENCE * (what != "spectra"))
        self.report.notes.append(
            f"{count} steps on the {what} took mAP in mixed galleries from {before.mean():.1%} to "
            f"{marks.mean():.1%}, and are {'kept' if helped else 'dropped'}."
        )
        if helped:
            self.metrics, self.marks = metrics, marks
            self.report.held_out[what] = float(marks.alone.mean())
        return helped
