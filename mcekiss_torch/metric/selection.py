"""Choosing the smoothing and the form on held-out identities."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from ..core.names import FORMS
from ..core.progress import track
from .folds import Fold, held_out_precision, improves
from .pairs import pair_covariances
from .settings import Settings, Shape
from .smoothing import ClosedForm, Whitening, smooth

NEGATIVE_WEIGHTS = (1.0, 0.9, 0.7, 0.3)
LEAST_FLOOR, MOST_FLOOR = 1e-6, 100.0
#: Below this many features a row's length may be what tells identities apart.
WIDE = 32
#: Up to this many rows per dimension, data counts as scarce.
SCARCE = 4


def safe_shape(settings: Settings, rows: int, identities: int, rank: int, width: int) -> Shape:
    """Where the search starts, and the answer when no identities can be held out.

    The fewer the rows per dimension, the higher the floor. The fewer the identities, the less their
    span says about where other people differ, and the lower γ.
    """
    scarce = rows <= SCARCE * rank
    negative_weight = 0.7 if identities < 30 else 0.9 if identities < 150 and scarce else 1.0
    form = "indefinite" if scarce and identities >= 30 else "psd"
    return Shape(
        form if settings.form == "auto" else settings.form,
        settings.floor or 0.7 * min(1.0, rank / (rows - 1)),
        negative_weight,
        unit_length=width >= WIDE,
    )


class FoldFits:
    """The closed form of every fold, for any shape."""

    def __init__(self, coordinates: Sequence[Tensor], ranks: Sequence[int], folds: Sequence[Fold]):
        self.coordinates, self.folds = coordinates, folds
        self._covariances = [
            [
                pair_covariances(x[fold.train, :rank], fold.train_labels, balanced=True)
                for x, rank in zip(coordinates, ranks, strict=True)
            ]
            for fold in track(folds, "estimating covariances")
        ]
        self._whitenings: dict[float, list[list[Whitening]]] = {}
        self._held: dict[tuple[float, bool], list[list[Tensor]]] = {}
        self._scores: dict[Shape, Tensor] = {}

    def forms(self, shape: Shape) -> list[ClosedForm]:
        if shape.floor not in self._whitenings:
            dtype = self.coordinates[0].dtype
            self._whitenings[shape.floor] = [
                [smooth(pair, len(fold.train), shape.floor, dtype) for pair in covariances]
                for fold, covariances in zip(
                    track(self.folds, "smoothing"), self._covariances, strict=True
                )
            ]
        return [ClosedForm(parts, shape) for parts in self._whitenings[shape.floor]]

    def held(self, shape: Shape) -> list[list[Tensor]]:
        """Per fold and part, the held-out rows, whitened."""
        key = (shape.floor, shape.has_tail)
        if key not in self._held:
            pairs = zip(self.forms(shape), self.folds, strict=True)
            self._held = {key: [form.whiten(self.coordinates, fold.held) for form, fold in pairs]}
        return self._held[key]

    def precision(self, shape: Shape, correction: Tensor | None = None) -> Tensor:
        if correction is None and shape in self._scores:
            return self._scores[shape]
        pairs = zip(self.forms(shape), self.held(shape), strict=True)
        embeddings = (form.embed(held, form.weights(correction)) for form, held in pairs)
        scores = held_out_precision(self.folds, embeddings)
        if correction is None:
            self._scores[shape] = scores
        return scores

    def keep_only(self, floor: float) -> None:
        self._whitenings = {key: value for key, value in self._whitenings.items() if key == floor}


def choose_shape(fits: FoldFits, start: Shape, settings: Settings, plentiful: bool) -> Shape:
    """Change one choice at a time, and only for a gain that stands above the folds' noise."""

    def best(shape: Shape, others: Sequence[Shape], errors: float = 1.0) -> Shape:
        now = fits.precision(shape)
        better = [other for other in others if improves(fits.precision(other), now, errors)]
        return max(better, key=lambda other: float(fits.precision(other).mean()), default=shape)

    def best_form(shape: Shape) -> Shape:
        forms = FORMS if settings.form == "auto" else (settings.form,)
        others = [
            replace(shape, form=form, unit_length=unit)
            for form in forms
            for unit in ((False,) if form == "cosine" else (True, False))
        ]
        shape = best(shape, others)
        return best(shape, [replace(shape, negative_weight=g) for g in NEGATIVE_WEIGHTS])

    shape = best_form(start)
    if settings.floor is not None:
        return shape
    if plentiful:
        # Columns on very different scales show no gain until the floor is far lower.
        shape = best(shape, [replace(shape, floor=floor) for floor in (1e-3, LEAST_FLOOR)], 2.0)
    for factor in (1 / 3, 3):
        origin = shape
        while LEAST_FLOOR <= shape.floor * factor <= MOST_FLOOR:
            step = best(shape, [replace(shape, floor=shape.floor * factor)])
            if step == shape:
                break
            shape = step
        if shape != origin:
            break
    fits.keep_only(shape.floor)
    return shape if shape.floor == start.floor else best_form(shape)
