"""Plain cosine distance: the candidate that every automatic fit has to beat."""

import logging
from collections.abc import Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from ..core.embedding import Embedding
from .folds import MAX_HELD_OUT, Fold, held_out_precision, improves, sample_rows
from .pca import unit_scale
from .problem import Fit, Labelled
from .reduction import Reduction
from .settings import FitReport, Settings
from .spectra import Spectra, unit_rows
from .strangers import calibrate_folds

#: Above this mAP, cosine has either solved the task or been trained on these very identities.
SOLVED = 0.9

logger = logging.getLogger("mcekiss_torch")


class PlainCosine:
    """`declared` features came with parts. Others may be a network's, trained on these people."""

    def __init__(
        self, data: Labelled, validation: Labelled | None, folds: Sequence[Fold], declared: bool
    ) -> None:
        self.data, self.validation, self.folds, self.declared = data, validation, folds, declared
        self.scale = unit_scale(data.features, [(0, data.features.shape[1])])

    def embed(self, rows: Tensor) -> Embedding:
        return Embedding(unit_rows(self._scaled(rows)))

    @cached_property
    def precision(self) -> Tensor:
        return held_out_precision(self.folds, (self.embed(fold.held) for fold in self.folds))

    def beats_euclidean(self, generator: torch.Generator) -> bool:
        """Whether the training rows' lengths are noise, to be removed before anything is fitted."""
        if self.declared:
            return False
        rows = sample_rows(self.data.labels, MAX_HELD_OUT // 2, generator)
        labels, x = self.data.labels[rows], self._scaled(rows)
        fold = Fold(rows, labels, rows, labels)
        return improves(fold.precision(self.embed(rows)), fold.precision(Embedding(x - x.mean(0))))

    def flattered(self) -> bool:
        """Whether the folds are too easy to tell what would help new people."""
        return (
            self.validation is None and not self.declared and bool(self.precision.mean() > SOLVED)
        )

    def wins(self, learned: Tensor) -> bool:
        """Against per-identity scores on the first folds. A near tie goes to the safer one."""
        own = self.precision[: len(learned)]
        return improves(own, learned, 2.0) if self.declared else not improves(learned, own)

    def fit(self, settings: Settings, scores: dict[str, float], generator: torch.Generator) -> Fit:
        learned = max(value for name, value in scores.items() if name != "cosine")
        note = (
            f"Plain cosine wins: its held-out mAP is {scores['cosine']:.1%}, and the learned "
            f"metric's {learned:.1%} is no gain that can be trusted."
        )
        if self.validation is None and not self.declared:
            note += " If a network was trained on these identities, pass others as validation."
        logger.warning(note)
        x = self.data.features
        form, width = "cosine" if settings.form == "auto" else settings.form, x.shape[1]
        report = FitReport(
            settings.method, form, ranks=[width], cosine_won=True, held_out=scores, notes=[note]
        )
        reduction = Reduction([(0, width)], unit_input=True, scale=self.scale)
        spectra = Spectra.isotropic(x, width, width if width <= 1024 else 32)
        embedders = [self.embed] * len(self.folds)
        return Fit(
            [reduction],
            [spectra],
            report,
            partial(calibrate_folds, self.folds, embedders, None, generator),
        )

    def _scaled(self, rows: Tensor) -> Tensor:
        x = self.data.features
        if self.validation is not None and rows[0] >= len(x):
            x, rows = self.validation.features, rows - len(x)
        return x[rows] if self.scale is None else x[rows] * self.scale
