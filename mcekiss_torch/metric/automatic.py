"""The default fit, `mce`, and `smoothed`, which is the same without the gradient steps."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ..core.embedding import Embedding
from ..core.parts import Part
from ..core.progress import track
from . import steps
from .cosine import PlainCosine
from .folds import Fold, held_out_precision, identity_folds, improves, validation_fold
from .pairs import pair_covariances
from .pca import add_sketch, fit_normalization, fit_projection
from .problem import Fit, Labelled, seeded
from .reduction import Reduction
from .selection import SCARCE, WIDE, FoldFits, choose_shape, safe_shape
from .settings import FitReport, Settings, Shape
from .smoothing import ClosedForm, smooth
from .strangers import Embedder, calibrate_folds

#: All parts' projections hold about this many numbers, at 640 to 1,024 dimensions a part.
PROJECTION_BUDGET = 62_000_000
MIN_SPECTRUM_IDENTITIES = 30
MIN_EIGENVECTOR_ROWS, MIN_EIGENVECTOR_IDENTITIES = 1500, 100
MAX_STEPS, CHECK_EVERY = 600, 50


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


class AutomaticFit:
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
        self._fold_forms: dict[int, ClosedForm] = {}
        everyone = torch.arange(len(data.labels), device=data.features.device)
        self.whole = Fold(everyone, data.labels, everyone, data.labels)
        if validation is None:
            self.folds = identity_folds(data.labels, self.generator)
        else:
            self.folds = [validation_fold(data.labels, validation.labels, self.generator)]

    def fit(self) -> Fit:
        x, report = self.data.features, self.report
        cosine = PlainCosine(
            self.data, self.validation, self.folds, declared=self.parts is not None
        )
        reductions = wide_reductions(
            x, self.settings, self.parts, cosine.beats_euclidean(self.generator)
        )
        sources = [x] if self.validation is None else [x, self.validation.features]
        self.coordinates = [torch.cat([r.in_blocks(rows) for rows in sources]) for r in reductions]
        report.ranks = [reduction.rank for reduction in reductions]
        shape = safe_shape(self.settings, len(x), self.identities, max(report.ranks), x.shape[1])
        if not self.folds:
            report.record(
                shape, "Too few identities to hold any out, so this is a safe closed form:"
            )
            return self._final(shape, None, reductions, [])

        fits = FoldFits(self.coordinates, report.ranks, self.folds)
        plentiful = len(x) > SCARCE * max(report.ranks)
        report.held_out["cosine"] = float(cosine.precision.mean())
        if cosine.flattered():
            return self._flattered(fits, cosine, reductions, plentiful)
        shape = choose_shape(fits, shape, self.settings, plentiful)
        folds = f"{len(self.folds)} folds of about {self.identities // len(self.folds)} held-out"
        held_out = "the validation" if self.validation else folds
        report.record(shape, f"Chosen on {held_out} identities:")
        report.held_out["closed form"] = float(fits.precision(shape).mean())
        correction = self._train_spectra(fits, shape)
        forms, scores = fits.forms(shape), fits.precision(shape, correction)
        embedders = self._fold_embedders(forms, correction)
        if trained := self._train_eigenvectors(forms, correction):
            scores, embedders = trained
        if cosine.wins(scores):
            return cosine.fit(self.settings, report.held_out, self.generator)
        return self._final(shape, correction, reductions, embedders)

    def _flattered(
        self, fits: FoldFits, cosine: PlainCosine, reductions: Sequence[Reduction], plentiful: bool
    ) -> Fit:
        """The folds cannot rank the candidates, so take a mild one if there is data for it."""
        form = "psd" if self.settings.form == "auto" else self.settings.form
        shape = Shape(form, self.settings.floor or 0.5, 0.6, unit_length=True)
        scores = self.report.held_out
        scores["closed form"] = float(fits.precision(shape).mean())
        ample = plentiful and self.identities >= MIN_EIGENVECTOR_IDENTITIES
        if not ample or scores["closed form"] < scores["cosine"] - 0.003:
            return cosine.fit(self.settings, scores, self.generator)
        self.report.record(
            shape,
            f"Plain cosine already has a held-out mAP of {scores['cosine']:.1%}, as if a network "
            "had been trained on these people. Without others as validation, the fit stays mild:",
        )
        embedders = self._fold_embedders(fits.forms(shape), None)
        return self._final(shape, None, reductions, embedders)

    def _closed_form(self, shape: Shape, fold: Fold) -> ClosedForm:
        covariances = (
            pair_covariances(y[fold.train, :rank], fold.train_labels, balanced=True)
            for y, rank in zip(self.coordinates, self.report.ranks, strict=True)
        )
        dtype = self.data.features.dtype
        return ClosedForm(
            [smooth(pair, len(fold.train), shape.floor, dtype) for pair in covariances], shape
        )

    def _fold_embedders(
        self, forms: Sequence[ClosedForm], correction: Tensor | None
    ) -> list[Embedder]:
        """The folds' closed forms as embedders. Calibration reuses them."""
        self._fold_forms = {id(fold): form for fold, form in zip(self.folds, forms, strict=True)}
        return [self._refit(forms[0].shape, correction, fold) for fold in self.folds]

    def _refit(self, shape: Shape, correction: Tensor | None, fold: Fold) -> Embedder:
        form = self._fold_forms.get(id(fold)) or self._closed_form(shape, fold)
        return lambda rows: form.embed(
            form.whiten(self.coordinates, rows), form.weights(correction)
        )

    def _train_spectra(self, fits: FoldFits, shape: Shape) -> Tensor | None:
        report, before = self.report, fits.precision(shape)
        if self.step_limit == 0:
            return None
        if len(before) < MIN_SPECTRUM_IDENTITIES:
            report.notes.append(
                f"No steps on the spectra: they need {MIN_SPECTRUM_IDENTITIES} identities."
            )
            return None
        count = min(steps.SPECTRUM_STEPS, self.step_limit or MAX_STEPS)
        correction, report.losses = steps.train_spectra(fits, shape, count)
        if not self._judge("spectra", count, before, fits.precision(shape, correction), errors=0.0):
            return None
        report.spectrum_steps = count
        return correction

    def _train_eigenvectors(
        self, forms: Sequence[ClosedForm], correction: Tensor | None
    ) -> tuple[Tensor, list[Embedder]] | None:
        """Find on three folds how many steps help: their scores and metrics then, if any do."""
        report = self.report
        if self.step_limit == 0:
            return None
        sketched = any(x.shape[1] > k for x, k in zip(self.coordinates, report.ranks, strict=True))
        few = (
            len(self.data.labels) < MIN_EIGENVECTOR_ROWS
            or self.identities < MIN_EIGENVECTOR_IDENTITIES
        )
        if few or (sketched and forms[0].shape.has_tail):
            need = (
                f"{MIN_EIGENVECTOR_ROWS:,} rows of {MIN_EIGENVECTOR_IDENTITIES} identities"
                if few
                else "more rows"
            )
            report.notes.append(f"The eigenvectors stay as estimated: training them needs {need}.")
            return None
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

        start = best = snapshot()
        best_step, limit = 0, self.step_limit or MAX_STEPS
        for done in track(range(0, limit, CHECK_EVERY), "finding when to stop"):
            step = min(done + CHECK_EVERY, limit)
            for trainer in trainers:
                list(trainer.train(step - done))
            latest = snapshot()
            if latest[0].mean() <= best[0].mean() + 0.001:
                break
            best, best_step = latest, step
        after = best if best_step else latest
        if (
            not self._judge("eigenvectors", best_step or step, start[0], after[0], errors=1.0)
            or not best_step
        ):
            return None
        report.eigenvector_steps = best_step
        return best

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

    def _trained_embedding(
        self, trainer: steps.EigenvectorTrainer, factors: list[Tensor], rows: Tensor
    ) -> Embedding:
        return trainer.embed(trainer.form.whiten(self.coordinates, rows), factors)

    def _final(
        self,
        shape: Shape,
        correction: Tensor | None,
        reductions: Sequence[Reduction],
        embedders: Sequence[Embedder],
    ) -> Fit:
        """Apply the choices to all the training rows."""
        form, report = self._closed_form(shape, self.whole), self.report
        spectra = form.install(reductions, form.weights(correction))
        if count := report.eigenvector_steps:
            trainer = self._trainer(form, correction, self.whole)
            report.losses += [float(v) for v in track(trainer.train(count), "training", count)]
            spectra = trainer.spectra()
        refit = partial(self._refit, shape, correction)
        return Fit(
            reductions,
            spectra,
            report,
            partial(calibrate_folds, self.folds, embedders, refit, self.generator),
        )
