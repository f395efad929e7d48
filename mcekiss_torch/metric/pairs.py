"""Which pairs of rows count, and the second moments of their differences."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ..core.labels import JUNK
from ..core.precision import inner


@dataclass(frozen=True)
class PairLabels:
    """Integer codes per row. A same-person pair counts if it crosses cameras and groups."""

    ids: Tensor
    cameras: Tensor | None = None
    groups: Tensor | None = None
    #: Whether different-person pairs must cross cameras too.
    across: bool = False

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: Tensor) -> "PairLabels":
        cameras, groups = (None if x is None else x[rows] for x in (self.cameras, self.groups))
        return PairLabels(self.ids[rows], cameras, groups, self.across)

    def masks(self, other: "PairLabels | None" = None) -> tuple[Tensor, Tensor]:
        """Same-person and different-person pairs with the other rows, or among these: (N, M)."""
        ref = self if other is None else other
        same = self.ids[:, None] == ref.ids
        named = (self.ids != JUNK)[:, None] & (ref.ids != JUNK)
        positive = same & named
        if other is None:
            positive.diagonal().fill_(False)
        for own, theirs in ((self.cameras, ref.cameras), (self.groups, ref.groups)):
            if own is not None and theirs is not None:
                positive = positive & (own[:, None] != theirs)
        negative = named & ~same
        if self.across and self.cameras is not None:
            negative = negative & (self.cameras[:, None] != ref.cameras)
        return positive, negative

    @cached_property
    def classes(self) -> list[tuple[int, Tensor]]:
        """Partitions of the rows, with signs: their within-class pairs sum to the pairs that count.

        That is inclusion and exclusion: the identity's pairs, less those within a camera, less
        those within a group, plus those within both. The first partition is by identity.
        """
        result = [(1, self.ids.unique(return_inverse=True)[1])]
        for column in (self.cameras, self.groups):
            if column is not None:
                split = [(-s, c * (column.max() + 1) + column) for s, c in result]
                result += [(s, c.unique(return_inverse=True)[1]) for s, c in split]
        return result

    @cached_property
    def partners(self) -> Tensor:
        """How many same-person pairs each row is in: (N,)."""
        return torch.stack([s * (c.bincount()[c] - 1) for s, c in self.classes]).sum(0)

    def paired_identities(self) -> Tensor:
        return self.ids[self.partners > 0].unique()

    def usable(self) -> "PairLabels":
        """Without the cameras if requiring two would cost most identities their pairs.

        With just two cameras one queries the other, so no pair within a camera is ever ranked.
        """
        free = replace(self, cameras=None)
        if self.cameras is None or 2 * len(self.paired_identities()) < len(
            free.paired_identities()
        ):
            return free
        return replace(self, across=len(self.cameras.unique()) == 2)


def pair_covariances(
    x: Tensor, labels: PairLabels, balanced: bool = False
) -> tuple[Tensor, Tensor]:
    """Σ₁ and Σ₀, the mean of (x_i − x_j)(x_i − x_j)ᵀ over same- and different-person pairs.

    Rows x (N, K) -> two float64 (K, K), from sums per class: a class of n rows with sum s
    contributes n Σ xxᵀ − ssᵀ. With `balanced`, an identity's weight in Σ₁ grows with its number of
    images, not of pairs.
    """
    # Differences do not see the identity's mean, and removing it avoids cancellation below.
    deviations, means, identity, size = _by_class(x, labels.classes[0][1])
    partners = labels.partners.to(x.dtype)
    weight = torch.ones_like(partners)
    if balanced:
        weight = (size / _sums(partners, identity).clamp_min(1))[identity]

    diagonal = torch.stack([s * c.bincount()[c] for s, c in labels.classes]).sum(0) * weight
    same = _scatter(deviations, diagonal)
    for sign, classes in labels.classes[1:]:
        class_weight = _sums(weight, classes) / classes.bincount()
        same -= sign * _scatter(_sums(deviations, classes), class_weight)

    same /= (partners * weight).double().sum() / 2

    different, pairs = _between(deviations, means, identity, size)
    if labels.across and labels.cameras is not None:
        for camera in labels.cameras.unique():
            rows = labels.cameras == camera
            within, count = _between(
                *_by_class(x[rows], identity[rows].unique(return_inverse=True)[1])
            )
            different, pairs = different - within, pairs - count
    return same, different / pairs


def _by_class(x: Tensor, classes: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Rows less their class's mean, the means, the classes and their sizes."""
    size = classes.bincount().to(x.dtype)
    means = _sums(x, classes) / size[:, None]
    return x - means[classes], means, classes, size


def _between(
    deviations: Tensor, means: Tensor, classes: Tensor, size: Tensor
) -> tuple[Tensor, Tensor]:
    """The sum of ddᵀ over pairs from different classes, and the number of those pairs."""
    total = len(deviations)
    scatter = _scatter(deviations, total - size[classes])
    scatter += total * _scatter(means - size @ means / total, size)
    return scatter, (total**2 - size.double().square().sum()) / 2


def second_moment(differences: Tensor) -> Tensor:
    """The mean of ddᵀ over listed differences (N, K): float64 (K, K)."""
    return _scatter(differences, differences.new_ones(len(differences))) / len(differences)


def _sums(x: Tensor, classes: Tensor) -> Tensor:
    return x.new_zeros((int(classes.max()) + 1, *x.shape[1:])).index_add_(0, classes, x)


def _scatter(x: Tensor, weights: Tensor) -> Tensor:
    """Σ w xxᵀ for weights >= 0, accumulated in float64."""
    total = x.new_zeros((x.shape[1], x.shape[1]), dtype=torch.float64)
    for rows, root in zip(x.split(2048), weights.sqrt().split(2048), strict=True):
        columns = (rows * root[:, None]).T.contiguous()
        total += inner(columns, columns)
    return total
