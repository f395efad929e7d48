"""The default fit, `mce`, and `smoothed`, which is the same without the gradient steps."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from ..evaluation.embedding import Embedding
from ..evaluation.thresholds import Strangers
from ..parts import Part
from ..progress import track
from . import steps
from .folds import (
    MAX_HELD_OUT,
    Fold,
    held_out_precision,
    identity_folds,
    improves,
    sample_rows,
    validation_fold,
)
from .pairs import pair_covariances
from .pca import add_sketch, fit_normalization, fit_projection, unit_scale
from .problem import Fit, Labelled, seeded
from .reduction import Reduction
from .selection import SCARCE, WIDE, FoldFits, choose_shape, safe_shape
from .settings import FitReport, Settings
from .smoothing import ClosedForm, Shape, smooth
from .spectra import Spectra, unit_rows

#: All parts' projections hold about this many numbers, at 640 to 1,024 dimensions a part.
PROJECTION_BUDGET = 62_000_000
MIN_SPECTRUM_IDENTITIES = 30
MIN_EIGENVECTOR_ROWS, MIN_EIGENVECTOR_IDENTITIES = 1500, 100
MAX_STEPS, CHECK_EVERY = 600, 50
#: Above this mAP, cosine has either solved the task or been trained on these very identities.
SOLVED = 0.9

Embedder = Callable[[Tensor], Embedding]
logger = logging.getLogger("mcekiss_torch")


def fit_automatic(
    data: Labelled, settings: Settings, parts: Sequence[Part] | None, validation: Labelled | None
) -> Fit:
    return _Automatic(data, settings, parts, validation).fit()


def wide_reductions(
    x: Tensor, settings: Settings, parts: Sequence[Part] | None, unit_input: bool = False
) -> list[Reduction]:
    """Per part: normalisation, and every dimension that the rows span, up to a cap."""
    total = sum(part.width for part in parts) if parts else x.shape[1]
    rank = settings.pca or min(max(PROJECTION_BUDGET // total, 640), 1024)
    reductions, generator = [], seeded(settings.seed)
    for part in track(parts or [Part("all", ((0, x.shape[1]),))], "reducing features"):
        unit_blocks = parts is not None and all(b - a >= WIDE for a, b in part.blocks)
        reduction = fit_normalization(
            x, part.blocks, unit_input=unit_input, unit_blocks=unit_blocks
        )
        if min(rank, len(x) - 1) < part.width:
            fit_projection(reduction, x, rank, generator)
            # Components from few rows hold much less of a new row than of their own.
            if settings.pca is None and len(x) <= SCARCE * rank:
                add_sketch(reduction, generator)
        reductions.append(reduction)
    return reductions


class _Automatic:
    """The stages in order. Each keeps its result only if held-out identities gain by it."""

    def __init__(
        self,
        data: Labelled,
        settings: Settings,
        parts: Sequence[Part] | None,
        validation: Labelled | None,
    ) -> None:
        self.data, self.settings, self.parts, self.validation = data, settings, parts, validation
        self.generator = seeded(settings.seed)
        self.report = FitReport(settings.method)
        self.identities = len(data.labels.paired_identities())
        self.step_limit = 0 if settings.method == "smoothed" else settings.steps
        self.scale = unit_scale(data.features, [(0, data.features.shape[1])])
        if validation is None:
            self.folds = identity_folds(data.labels, self.generator)
        else:
            self.folds = [validation_fold(data.labels, validation.labels, self.generator)]

    def fit(self) -> Fit:
        x, report = self.data.features, self.report
        unit_input = self.parts is None and self._length_is_noise()
        reductions = wide_reductions(x, self.settings, self.parts, unit_input)
        sources = [x] if self.validation is None else [x, self.validation.features]
        self.coordinates = [torch.cat([r.in_blocks(rows) for rows in sources]) for r in reductions]
        report.ranks = [reduction.rank for reduction in reductions]
        shape = safe_shape(self.settings, len(x), self.identities, max(report.ranks), x.shape[1])
        if not self.folds:
            self._note(shape, "Too few identities to hold any out, so this is a safe closed form:")
            return self._final(shape, None, reductions, [])

        fits = FoldFits(self.coordinates, report.ranks, self.folds)
        shape = choose_shape(fits, shape, self.settings, len(x) > SCARCE * max(report.ranks))
        held_out = "the validation" if self.validation else f"{len(self.folds)} folds of held-out"
        self._note(shape, f"Chosen on {held_out} identities:")
        cosine = held_out_precision(self.folds, [self._cosine(fold.held) for fold in self.folds])
        report.held_out["cosine"] = float(cosine.mean())
        report.held_out["closed form"] = float(fits.precision(shape).mean())
        correction = self._train_spectra(fits, shape)
        if self._cosine_wins(cosine, fits.precision(shape, correction)):
            return self._plain_cosine()
        forms = fits.forms(shape)
        embedders = self._train_eigenvectors(forms, correction) or [
            partial(self._closed_embedding, form, form.weights(correction)) for form in forms
        ]
        return self._final(shape, correction, reductions, embedders)

    def _note(self, shape: Shape, why: str) -> None:
        report = self.report
        report.form, report.floor = shape.form, shape.floor
        report.negative_weight, report.unit_length = shape.negative_weight, shape.unit_length
        report.notes.append(
            f"{why} a floor of {shape.floor:.2g} mean eigenvalues, a negative weight of "
            f"{shape.negative_weight:g}{', rows of unit length' if shape.unit_length else ''}."
        )

    def _cosine(self, rows: Tensor) -> Embedding:
        x = self.data.features
        if self.validation is not None and rows[0] >= len(x):
            x, rows = self.validation.features, rows - len(x)
        return Embedding(unit_rows(x[rows] if self.scale is None else x[rows] * self.scale))

    def _length_is_noise(self) -> bool:
        """Whether rows match better by cosine than by Euclidean distance, as many networks' do."""
        rows = sample_rows(self.data.labels, MAX_HELD_OUT, self.generator)
        fold = Fold(rows, self.data.labels[rows], rows, self.data.labels[rows])
        x = self.data.features[rows] * (1 if self.scale is None else self.scale)
        return improves(
            fold.precision(self._cosine(rows)), fold.precision(Embedding(x - x.mean(0)))
        )

    def _cosine_wins(self, cosine: Tensor, learned: Tensor) -> bool:
        if self.parts is not None:
            return improves(cosine, learned, 2.0)
        # Features of unknown origin may come from a network that was trained on these identities.
        if self.validation is None and cosine.mean() > SOLVED:
            return True
        return not improves(learned, cosine)

    def _plain_cosine(self) -> Fit:
        x, scores = self.data.features, self.report.held_out
        note = (
            f"Plain cosine wins, with a held-out mAP of {scores['cosine']:.1%} against "
            f"{max(v for k, v in scores.items() if k != 'cosine'):.1%}: no learned gain can be trusted."
        )
        if self.validation is None and self.parts is None:
            note += " If a network was trained on these identities, pass others as validation."
        logger.warning(note)
        form = "cosine" if self.settings.form == "auto" else self.settings.form
        width = x.shape[1]
        report = FitReport(self.settings.method, form, ranks=[width], held_out=scores, notes=[note])
        report.cosine_won = True
        reduction = Reduction([(0, width)], unit_input=True)
        reduction.scale = self.scale
        spectra = Spectra.isotropic(x, width, width if width <= 1024 else 32)
        return Fit(
            [reduction], [spectra], report, self._strangers([self._cosine] * len(self.folds))
        )

    def _train_spectra(self, fits: FoldFits, shape: Shape) -> Tensor | None:
        report, before = self.report, fits.precision(shape)
        if self.step_limit == 0:
            return None
        if len(before) < MIN_SPECTRUM_IDENTITIES:
            report.notes.append(
                f"No gradient steps: they need {MIN_SPECTRUM_IDENTITIES} identities."
            )
            return None
        count = min(steps.SPECTRUM_STEPS, self.step_limit or MAX_STEPS)
        correction, report.losses = steps.train_spectra(fits, shape, count)
        after = fits.precision(shape, correction)
        if not self._judge("spectra", count, before, after, errors=0.0):
            return None
        report.spectrum_steps = count
        return correction

    def _train_eigenvectors(
        self, forms: Sequence[ClosedForm], correction: Tensor | None
    ) -> list[Embedder]:
        """Find how many steps help. Returns the folds' metrics at that point, if any do."""
        report, rows = self.report, len(self.data.features)
        if self.step_limit == 0:
            return []
        sketched = any(x.shape[1] > k for x, k in zip(self.coordinates, report.ranks, strict=True))
        if sketched and forms[0].shape.has_tail:
            report.notes.append(
                "The eigenvectors stay as estimated: the rows span too little to train them."
            )
            return []
        if rows < MIN_EIGENVECTOR_ROWS or self.identities < MIN_EIGENVECTOR_IDENTITIES:
            report.notes.append(
                f"The eigenvectors stay as estimated: training them needs {MIN_EIGENVECTOR_ROWS:,} "
                f"rows of {MIN_EIGENVECTOR_IDENTITIES} identities."
            )
            return []
        trainers = [
            self._trainer(form, correction, fold)
            for form, fold in zip(forms[:3], self.folds, strict=False)
        ]

        def snapshot() -> tuple[Tensor, list[Embedder]]:
            embedders: list[Embedder] = [
                partial(self._trained_embedding, t, [f.clone() for f in t.factors])
                for t in trainers
            ]
            held = [embed(fold.held) for embed, fold in zip(embedders, self.folds, strict=False)]
            return held_out_precision(self.folds, held), embedders

        before, embedders = snapshot()
        best, best_step, limit = before, 0, self.step_limit or MAX_STEPS
        for done in track(range(0, limit, CHECK_EVERY), "finding when to stop"):
            step = min(done + CHECK_EVERY, limit)
            for trainer in trainers:
                list(trainer.train(step - done))
            scores, latest = snapshot()
            if scores.mean() > best.mean() + 0.001:
                best, best_step, embedders = scores, step, latest
            elif step >= best_step + 2 * CHECK_EVERY:
                break
        if not self._judge("eigenvectors", best_step or step, before, best, errors=1.0):
            return []
        report.eigenvector_steps = best_step
        return embedders

    def _judge(self, what: str, count: int, before: Tensor, after: Tensor, errors: float) -> bool:
        helped = improves(after, before, errors)
        self.report.notes.append(
            f"{count} steps on the {what} took held-out mAP from {before.mean():.1%} to "
            f"{after.mean():.1%}, and are {'kept' if helped else 'dropped'}."
        )
        if helped:
            self.report.held_out[what] = float(after.mean())
        return helped

    def _trainer(
        self, form: ClosedForm, correction: Tensor | None, fold: Fold
    ) -> steps.EigenvectorTrainer:
        return steps.EigenvectorTrainer(
            form,
            form.weights(correction),
            self.coordinates,
            fold.train,
            fold.train_labels,
            self.generator,
        )

    def _closed_embedding(self, form: ClosedForm, weights: list[Tensor], rows: Tensor) -> Embedding:
        return form.embed(form.whiten(self.coordinates, rows), weights)

    def _trained_embedding(
        self, trainer: steps.EigenvectorTrainer, factors: list[Tensor], rows: Tensor
    ) -> Embedding:
        return trainer.embed(trainer.form.whiten(self.coordinates, rows), factors)

    def _strangers(self, embedders: Sequence[Embedder]) -> Callable[[], Iterator[Strangers]]:
        pairs = list(zip(self.folds, embedders, strict=False))
        return lambda: (fold.strangers(embed, self.generator) for fold, embed in pairs)

    def _final(
        self,
        shape: Shape,
        correction: Tensor | None,
        reductions: Sequence[Reduction],
        embedders: Sequence[Embedder],
    ) -> Fit:
        """Apply the choices to all the training rows."""
        x, labels, report = self.data.features, self.data.labels, self.report
        covariances = (
            pair_covariances(y[: len(x), :rank], labels, balanced=True)
            for y, rank in zip(self.coordinates, report.ranks, strict=True)
        )
        form = ClosedForm(
            [smooth(pair, len(x), shape.floor, x.dtype) for pair in covariances], shape
        )
        spectra = form.install(reductions, form.weights(correction))
        if report.eigenvector_steps:
            rows = torch.arange(len(x), device=x.device)
            trainer = self._trainer(form, correction, Fold(rows, labels, rows, labels))
            count = report.eigenvector_steps
            report.losses += [float(v) for v in track(trainer.train(count), "training", count)]
            spectra = trainer.spectra()
        return Fit(reductions, spectra, report, self._strangers(embedders))
