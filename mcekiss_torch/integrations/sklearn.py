"""MCE-KISS as a scikit-learn transformer."""

from typing import Any, Self

import numpy as np
import torch

from ..core.labels import Labels, as_text
from ..fitting import MCEKISS

try:
    from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError("this adapter needs scikit-learn: install the `sklearn` extra") from error

_DTYPES = [np.float64, np.float32]


class MCEKISSTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Maps rows to vectors whose squared Euclidean distance is the fitted metric, `metric_`.

    If the features are wider than the fit's components, each vector is also scaled so that training
    rows and later ones are equally easy to find.

    The options are `MCEKISS`'s; the form is `psd` or `cosine`. As there, the label -1 is junk,
    unless it is one of just two classes.
    """

    def __init__(
        self,
        *,
        form: str = "psd",
        method: str = "mce",
        parts: Any = None,
        pca: int | None = None,
        floor: float | None = None,
        dims: int | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.form = form
        self.method = method
        self.parts = parts
        self.pca = pca
        self.floor = floor
        self.dims = dims
        self.random_state = random_state

    def fit(
        self, X: Any, y: Labels, cameras: Labels | None = None, groups: Labels | None = None
    ) -> Self:
        if self.form not in ("psd", "cosine"):
            raise ValueError(f"a transformer needs the form 'psd' or 'cosine', got {self.form!r}")
        X, y = validate_data(self, X, y, dtype=_DTYPES, ensure_min_samples=2)
        options = self.get_params()
        seed = options.pop("random_state") or 0
        if isinstance(seed, np.random.RandomState):
            seed = seed.randint(2**31 - 1)
        classes, codes = np.unique(as_text(y), return_inverse=True)
        metric = MCEKISS(seed=seed, **options)
        self.metric_ = metric.fit(X, codes if len(classes) == 2 else y, cameras, groups=groups)
        self._frozen = metric.freeze(compact=False)
        self._n_features_out = self._frozen.embed(X[:1]).vectors.shape[1]
        return self

    def transform(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        X = validate_data(self, X, dtype=_DTYPES, reset=False)
        with torch.no_grad():
            z, offsets = self._frozen.embed(X), self._frozen.offsets
            vectors = z.vectors if offsets is None else offsets.folded(z)
        return vectors.numpy().astype(X.dtype, copy=False)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
