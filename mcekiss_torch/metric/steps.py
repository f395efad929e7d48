"""The default's gradient steps: on the spectra, then with enough data on the eigenvectors."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.embedding import Embedding
from ..core.precision import inner
from .criterion import descend, mce_criterion, standardized
from .folds import sample_rows
from .pairs import PairLabels
from .selection import FoldFits
from .settings import Shape
from .smoothing import ClosedForm, kept_directions, spread
from .spectra import Spectra, embedding, join, unit_rows

SPECTRUM_STEPS = 20
BATCH_ROWS, ROWS_PER_IDENTITY = 576, 6


def train_spectra(fits: FoldFits, shape: Shape, steps: int) -> tuple[Tensor, list[float]]:
    """A correction of the weights that lowers the loss on people the covariances never saw.

    On the covariances' own pairs the loss is already near zero, and descending on it only overfits.
    """
    forms, held = fits.forms(shape), fits.held(shape)
    scaled = [form.scaled(rows) for form, rows in zip(forms, held, strict=True)]
    correction = forms[0].no_correction().requires_grad_()
    identities = sum(len(fold.held_labels.paired_identities()) for fold in fits.folds)
    pull = 0.035 / identities**0.5

    def loss() -> Tensor:
        total = pull * correction.square().sum()
        for fold, form, rows, vectors in zip(fits.folds, forms, held, scaled, strict=True):
            z = embedding(vectors, spread(form.weights(correction), rows), shape.form)
            distances = standardized(z.distances(z), fold.masks[1])
            # Many held-out pairs are errors; the offset keeps them on the sigmoid's slope.
            total = total + mce_criterion(distances, *fold.masks, 10 / 3, 2.0, softness=0.15) / len(
                forms
            )
        return total

    losses = [float(x) for x in descend(torch.optim.Adam([correction], lr=0.06), loss, steps)]
    return correction.detach(), losses


class EigenvectorTrainer:
    """Descends on a free factor per part, starting from the closed form's.

    Training rows get noise shaped like the smoothing floor, which keeps the steps from undoing the
    smoothing. The factor that is used is a running average over the last steps.
    """

    def __init__(
        self,
        form: ClosedForm,
        weights: Sequence[Tensor],
        coordinates: Sequence[Tensor],
        rows: Tensor,
        labels: PairLabels,
        generator: torch.Generator,
    ) -> None:
        self.form, self.labels, self.generator = form, labels, generator
        self._whitened = form.whiten(coordinates, rows)
        kept = [w[:-1][kept_directions(w[:-1], form.shape.form)] for w in weights]
        self._signs = [w.sign() for w in kept]
        self._roots = [w.abs().sqrt() for w in kept]
        widths = [y.shape[1] for y in self._whitened]
        self._noise = [
            F.pad((1.5 * part.floor_share).sqrt(), (0, width - len(part.ratios)))
            for part, width in zip(form.parts, widths, strict=True)
        ]
        self._mixing = [
            w.new_zeros(len(w), k).requires_grad_() for w, k in zip(kept, widths, strict=True)
        ]
        groups = [{"params": [m], "lr": 0.02 / m.shape[1] ** 0.5} for m in self._mixing]
        self._optimizer = torch.optim.Adam(groups, weight_decay=1e-3)
        self.factors = [factor.detach() for factor in self._factors()]

    def train(self, steps: int) -> Iterator[Tensor]:
        for loss in descend(self._optimizer, self._loss, steps):
            for average, factor in zip(self.factors, self._factors(), strict=True):
                average.lerp_(factor, 0.05)
            yield loss

    def embed(self, whitened: Sequence[Tensor], factors: Sequence[Tensor]) -> Embedding:
        shape = self.form.shape
        rows = [unit_rows(y) if shape.unit_length else y for y in whitened]
        vectors = join([inner(y, factor) for y, factor in zip(rows, factors, strict=True)])
        return embedding(vectors, torch.cat(self._signs), shape.form)

    def spectra(self) -> list[Spectra]:
        """The averaged factors, diagonalised again."""
        result = []
        for factor, signs in zip(self.factors, self._signs, strict=True):
            values, vectors = torch.linalg.eigh(((factor.T * signs) @ factor).double())
            values, vectors = values.flip(0).to(factor), vectors.flip(1).to(factor)
            kept = kept_directions(values, self.form.shape.form)
            product = values.abs().max().clamp_min(1e-10).square().expand_as(values[kept])
            result.append(Spectra.from_weights(vectors[:, kept], values[kept], product))
        return result

    def _factors(self) -> list[Tensor]:
        """(R, K) per part: diag(root) (I + mixing)."""
        return [
            (mixing + torch.eye(*mixing.shape, dtype=root.dtype, device=root.device))
            * root[:, None]
            for mixing, root in zip(self._mixing, self._roots, strict=True)
        ]

    def _loss(self) -> Tensor:
        rows = sample_rows(self.labels, BATCH_ROWS, self.generator, ROWS_PER_IDENTITY)
        widest = max(len(noise) for noise in self._noise)
        draw = torch.randn(len(rows), widest, generator=self.generator).to(self._noise[0])
        noisy = [
            y[rows].addcmul_(draw[:, : len(noise)], noise)
            for y, noise in zip(self._whitened, self._noise, strict=True)
        ]
        z = self.embed(noisy, self._factors())
        positive, negative = self.labels[rows].masks()
        distances = standardized(z.distances(z), negative)
        return mce_criterion(distances, positive, negative, 5.0, softness=0.1)
