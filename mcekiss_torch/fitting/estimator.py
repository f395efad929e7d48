"""The public metric: the distance, and every way to fit it."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

from ..core.labels import Labels
from ..core.names import DEFAULT_FALSE_ACCEPT_RATE
from ..core.tensors import Matrix
from ..data.batches import batch_rows
from ..data.rows import tensor_rows
from ..metric import Mahalanobis
from .methods import calibrate_on, fit_listed_pairs, fit_rows, fit_unlabelled


class MCEKISS(Mahalanobis):
    """δ(x, y) = (x − y)ᵀ (Σ₁⁻¹ − Σ₀⁻¹) (x − y), summed over parts, after a fitted reduction.

    `MCEKISS()` is empty until `fit` or `load_state_dict`. `MCEKISS(width)` starts near the cosine
    distance, for training with `MCELoss(metric=...)`. The parameters are in `spectra`.

    parts: groups of columns with a metric each, such as a descriptor's `parts`.
    method: `mce`, `smoothed`, `mce-paper`, `kiss`, `xqda`, `cosine` or `euclidean`.
    form: `auto`, `indefinite`, `psd` (negative directions dropped) or `cosine` (then unit length).
    dims: the most numbers in a fitted metric's vectors.
    pca: dimensions per part. floor: the smoothing, in mean eigenvalues of Σ₀.
    steps: the gradient steps of `mce-paper`, or the most that `mce` may take.
    rank: the eigenvectors kept (k) by `mce-paper` or a fresh metric. xi, lr: for `mce-paper`.
    negatives: different-person pairs per same-person pair, or "all", for `kiss` and `mce-paper`.
    """

    def fit(
        self,
        features: Matrix,
        ids: Labels,
        cameras: Labels | None = None,
        *,
        groups: Labels | None = None,
        validation: Sequence[Any] | None = None,
        false_accept_rate: float | None = None,
        distributed: bool = False,
    ) -> Self:
        """Fit on training people's features (N, D), replacing the parameters. See `report` after.

        Same-person pairs within a camera or within a group (a burst, a track) do not count.
        `validation=(features, ids[, cameras[, groups]])` are other people to make every choice on.
        `calibration` is for `false_accept_rate`; without one, `mce` and `smoothed` take 0.1 and the
        others skip it. With `distributed`, every process calls this with its own rows, and all end
        with the same metric.
        """
        rows = tensor_rows(features, (ids, cameras, groups), self._anchor, distributed)
        return fit_rows(self, rows, validation, false_accept_rate)

    def fit_batches(
        self,
        batches: Iterable[Sequence[Any]],
        *,
        validation: Sequence[Any] | None = None,
        false_accept_rate: float | None = None,
        distributed: bool = False,
    ) -> Self:
        """`fit` in bounded memory, on batches of (features, ids[, cameras[, groups]]).

        They are read three times or more, and must give the same rows each time, in any order.
        """
        rows = batch_rows(batches, self._anchor, distributed)
        return fit_rows(self, rows, validation, false_accept_rate)

    def fit_unlabelled(
        self,
        features: Matrix,
        cameras: Labels | None = None,
        *,
        groups: Labels | None = None,
        false_accept_rate: float | None = None,
    ) -> Self:
        """`fit` on identities that are guessed by grouping the rows. Each needs several rows."""
        return fit_unlabelled(self, features, (cameras, groups), false_accept_rate, self._anchor)

    def fit_pairs(self, first: Matrix, second: Matrix, same: Labels) -> Self:
        """Fit the closed form on pairs of rows (N, D); `same` (N,) marks those of one person."""
        return fit_listed_pairs(self, (first, second), same, self._anchor)

    def calibrate(
        self,
        features: Matrix,
        ids: Labels,
        cameras: Labels | None = None,
        *,
        groups: Labels | None = None,
        false_accept_rate: float = DEFAULT_FALSE_ACCEPT_RATE,
    ) -> Self:
        """Set `calibration` from three or more people that the metric was not fitted on."""
        return calibrate_on(self, (features, ids, cameras, groups), false_accept_rate, self._anchor)
