"""An offset per gallery row, so that training images and later ones compete on equal terms.

With more features than rows, a training image lies wholly in the fitted span and a later one does
not, and δ puts one kind nearer to everybody. Some rows of either kind are near everybody, too. The
offset measures both from the row alone: it needs neither its id nor a list of training images.
"""

import torch
from torch import Tensor, nn

from ..core.embedding import Embedding
from ..core.precision import full_precision

#: The share of the cohort that counts as near a row, and the fewest rows that do.
NEAR_SHARE, LEAST_NEAR = 0.05, 3
#: A row is wholly new if the fitted span misses this much of what it misses of a cohort row.
WHOLLY_NEW = 0.6
#: So many of the cohort's rows show what is usual for a new row.
USUAL_ROWS = 64


class Cohort(nn.Module):
    """Reduced training `rows` (C, K), made to look unseen, and the `weights` (5,) of the traits.

    `sketched` (K,) is 1 in the columns that lie outside the fitted span, and else 0.
    `kept` is 1 in the columns of the frozen vectors that a gallery keeps.
    """

    rows: Tensor
    sketched: Tensor
    weights: Tensor
    kept: Tensor | None

    def __init__(
        self, rows: Tensor, sketched: Tensor, weights: Tensor, kept: Tensor | None = None
    ) -> None:
        super().__init__()
        self._buffers.update(rows=rows, sketched=sketched, weights=weights, kept=kept)


class Offsets(nn.Module):
    """A cohort under one metric, which has `embedded` its rows."""

    vectors: Tensor
    norms: Tensor
    sketched: Tensor
    weights: Tensor
    usual: Tensor
    unit: Tensor
    wholly_new: Tensor

    def __init__(self, cohort: Cohort, embedded: Embedding) -> None:
        super().__init__()
        self.register_buffer("vectors", embedded.vectors)
        self.register_buffer("norms", embedded.norms())
        self.register_buffer("sketched", cohort.sketched.clone())
        self.register_buffer("weights", cohort.weights.clone())
        step = 1 + (len(embedded) - 1) // USUAL_ROWS
        distances = embedded[::step].distances(embedded, self.norms)
        self.register_buffer("unit", distances.std())
        own = torch.eye(len(embedded), device=distances.device)[::step] > 0
        usual = _position(embedded[::step], distances.masked_fill(own, torch.inf))
        self.register_buffer("usual", usual.mean(0))
        self.register_buffer("wholly_new", WHOLLY_NEW * self._outside(cohort.rows).mean())

    def forward(self, z: Embedding, reduced: Tensor) -> Tensor:
        """Each row's offset: (N,). It is about zero for a usual new row."""
        return self.traits(z, self.trained(reduced)) @ self.weights.to(reduced)

    def trained(self, reduced: Tensor) -> Tensor:
        """From 1 for a row inside the fitted span to 0 for one that is wholly new: (N,)."""
        return (self.wholly_new - self._outside(reduced)).relu() / self.wholly_new.clamp_min(1e-30)

    def traits(self, z: Embedding, trained: Tensor) -> Tensor:
        """How far from usual a row lies: if it is new, and if it is trained; and which: (N, 5)."""
        cohort, trained = Embedding(self.vectors.to(trained), z.weights), trained[:, None]
        unusual = _position(z, z.distances(cohort, self.norms.to(trained))) - self.usual
        return torch.cat([(1 - trained) * unusual, trained * unusual, trained * self.unit], 1)

    def folded(self, z: Embedding) -> Tensor:
        """Vectors for a plain Euclidean search, which cannot tell a query from a gallery row.

        Each is scaled until its mean distance to the nearest of the cohort falls by its offset.
        """
        if z.offsets is None or not self.sketched.any():
            return z.vectors
        norms = z.norms().clamp_min(1e-30)
        with full_precision(norms.device):
            near = -_mean_of_nearest(-z.vectors @ self.vectors.to(norms).T)
        root = ((norms - near).square() - norms * z.offsets).relu().sqrt()
        return z.vectors * ((near + root.copysign(norms - near)) / norms)[:, None]

    def _outside(self, reduced: Tensor) -> Tensor:
        squares = reduced.square()
        return squares @ self.sketched.to(squares) / squares.sum(1).clamp_min(1e-30)


def _position(z: Embedding, to_cohort: Tensor) -> Tensor:
    """Each row's mean δ from its nearest cohort rows, and its δ from the origin: (N, 2)."""
    return torch.stack([_mean_of_nearest(to_cohort), z.norms()], 1)


def _mean_of_nearest(to_cohort: Tensor) -> Tensor:
    size = to_cohort.shape[1]
    count = min(max(round(NEAR_SHARE * size), LEAST_NEAR), size - 1)
    return to_cohort.topk(count, largest=False).values.mean(1)
