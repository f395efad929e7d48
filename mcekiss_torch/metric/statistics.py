"""Σ₁ and Σ₀, the second moments of the differences within pairs, from sums that add.

No pair is listed: the pairs within a class of n rows with sum s give Σ ddᵀ = n Σ xxᵀ − ssᵀ.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.pairs import PairLabels
from ..core.precision import inner


class PairWeights(NamedTuple):
    """What each row's xxᵀ and each class's ssᵀ weigh in `Statistics.pairs`, known from labels."""

    rows: Tensor  # (N, 2)
    classes: Tensor  # (C, 2)
    #: Each row's share of `Statistics.counts`: (N, 2).
    counts: Tensor
    #: Each row's class in every partition, (P, N). Lone rows share a class of no weight.
    members: Tensor

    @classmethod
    def of(cls, labels: PairLabels, balanced: bool) -> PairWeights:
        """With `balanced`, an identity weighs as much as its rows in Σ₁, not as its pairs."""
        identity = labels.classes[0][1]
        weight = torch.ones(len(labels), dtype=torch.float64)
        if balanced:
            pairs = identity.bincount(labels.partners.double())
            weight = (identity.bincount() / pairs.clamp_min(1))[identity]
        shares, sizes, members, offset = [], [], [], 0
        for i, (sign, classes) in enumerate(labels.classes):
            size = classes.bincount()[classes]
            # Σ₀ is rid of each identity's pairs; if it crosses cameras, of those that do.
            in_different = torch.full_like(weight, i <= labels.across)
            shares.append(sign * torch.stack([weight, in_different], 1) * (size > 1)[:, None])
            sizes.append(size[:, None])
            members.append(torch.where(size > 1, classes + offset, 4 * len(labels)))
            offset += len(labels)
        share, size = torch.stack(shares), torch.stack(sizes)
        names, member = torch.stack(members).unique(return_inverse=True)
        by_class = share.new_zeros((len(names), 2)).index_put_((member,), share)
        return cls((share * size).sum(0), -by_class, (share * (size - 1)).sum(0) / 2, member)


class Statistics(NamedTuple):
    """Float64 sums over some identities' rows. Those of other identities add to them."""

    #: Σ ddᵀ over the same-person pairs that count, and over those that Σ₀ must leave out (2, K, K).
    pairs: Tensor
    counts: Tensor
    #: Σ [x, 1][x, 1]ᵀ over all rows, or per camera if pairs must cross two (1 or 2, K + 1, K + 1).
    sides: Tensor

    @classmethod
    def zeros(cls, width: int, across: bool, device: torch.device) -> Statistics:
        shapes = (2, width, width), (2,), (1 + across, width + 1, width + 1)
        return cls(*(torch.zeros(shape, dtype=torch.float64, device=device) for shape in shapes))

    @classmethod
    def of(cls, x: Tensor, labels: PairLabels, balanced: bool) -> Statistics:
        """Of rows that are all at hand."""
        result = cls.zeros(x.shape[1], labels.across, x.device)
        weights = PairWeights.of(labels, balanced)
        sums = x.new_zeros((len(weights.classes), x.shape[1]))
        for members in weights.members.to(x.device):
            sums.index_add_(0, members, x)
        result.add_rows(x, labels, weights.counts)
        result.add_pairs(torch.cat([x, sums]), torch.cat([weights.rows, weights.classes]))
        return cls(*(field.to(x.dtype) for field in result))

    @classmethod
    def total(cls, shares: Iterable[Statistics]) -> Statistics:
        return cls(*(torch.stack(same).double().sum(0) for same in zip(*shares, strict=True)))

    def add_pairs(self, x: Tensor, weights: Tensor) -> None:
        """Add the terms of rows or of class sums (N, K), with their `PairWeights` (N, 2)."""
        alike = torch.equal(weights[:, 0], weights[:, 1])  # Plain KISS needs only one product.
        columns = weights.to(x).T[: 1 if alike else 2]
        self.pairs.add_(torch.stack([inner(x.T * weight, x.T) for weight in columns]))

    def add_rows(self, x: Tensor, labels: PairLabels, counts: Tensor) -> None:
        self.counts.add_(counts.sum(0).to(self.counts))
        for side, total in enumerate(self.sides):
            own = x if len(self.sides) == 1 else x[labels.cameras == side]
            columns = F.pad(own, (0, 1), value=1).T.contiguous()
            total += inner(columns, columns)

    def covariances(self) -> Tensor:
        """Σ₁ and Σ₀: (2, K, K)."""
        a, b = self.sides[0], self.sides[-1]
        mixed = torch.outer(a[-1, :-1], b[-1, :-1])
        every = b[-1, -1] * a[:-1, :-1] + a[-1, -1] * b[:-1, :-1] - mixed - mixed.T
        count = a[-1, -1] * b[-1, -1]
        if len(self.sides) == 1:
            every, count = every / 2, (count - a[-1, -1]) / 2
        different = (every - self.pairs[1]) / (count - self.counts[1]).clamp_min(1)
        return torch.stack([self.pairs[0] / self.counts[0], different])


def second_moment(differences: Tensor) -> Tensor:
    """The mean of ddᵀ over listed differences (N, K): float64 (K, K)."""
    columns = (rows.T.contiguous() for rows in differences.split(2048))
    products = (inner(block, block).double() for block in columns)
    return sum(products, next(products)) / len(differences)
