"""Held-out identities, and scores on them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ..core.embedding import row_blocks
from ..core.tensors import join
from ..evaluation.ranking import Matches
from ..metric import MCEKISS, PairLabels, Reduction
from ..metric.pairs import sample_rows
from ..metric.statistics import Statistics
from . import recipe

#: The lots that a metric is not fitted on.
Out = tuple[int, ...]


def seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def some_rows(labels: PairLabels, limit: int, seed: int) -> Tensor:
    """All the rows in order, or a sample of at most `limit` with several of each identity."""
    if len(labels) <= limit:
        return torch.arange(len(labels))
    each = max(recipe.ROWS_PER_IDENTITY, limit // len(labels.ids.unique()))
    return sample_rows(labels, limit, seeded(seed), each).sort().values


@dataclass(frozen=True)
class Fold:
    """Rows to score, under a metric that was fitted without the lots in `out`."""

    out: Out
    features: Tensor
    labels: PairLabels

    @cached_property
    def masks(self) -> tuple[Tensor, Tensor]:
        positive, negative = self.labels.masks()
        return positive.to(self.features.device), negative.to(self.features.device)

    @cached_property
    def _matches(self) -> Matches:
        ids, cameras, groups = self.labels.ids, self.labels.cameras, self.labels.groups
        apart = {"cameras": cameras, "groups": torch.arange(len(ids)) if groups is None else groups}
        return Matches(ids, ids, {name: (x, x) for name, x in apart.items() if x is not None})

    def stretched(self, factor: float) -> "Fold":
        """A harder fold: each row lies so many times further from its identity's mean."""
        identity = self.labels.classes[0][1].to(self.features.device)
        sums = torch.zeros_like(self.features).index_add_(0, identity, self.features)
        means = sums[identity] / identity.bincount()[identity, None]
        return replace(self, features=means.lerp(self.features, factor))

    def precision(self, metric: MCEKISS) -> Tensor:
        """Each identity's mean AP, its rows querying all the other rows."""
        distances = metric(self.features).masked_fill_(~(self.masks[0] | self.masks[1]), torch.inf)
        ranks = self._matches.rank(distances, slice(None))
        counted = ranks.first > 0
        identity = self.labels.ids[counted].unique(return_inverse=True)[1]
        return identity.bincount(ranks.ap[counted]) / identity.bincount()


@dataclass(frozen=True)
class Survey:
    """Some of the training rows, on the CPU, and once they are reduced the statistics of all."""

    features: Tensor
    labels: PairLabels
    lots: Tensor
    device: torch.device
    #: Rows of other people, which take the place of the folds.
    validation: Fold | None
    #: Per part and lot, over the part's components and the first columns of its sketch.
    statistics: Sequence[Sequence[Statistics]] = ()

    def covariances(self, part: int, out: Out = ()) -> Tensor:
        """Σ₁ and Σ₀ of the other lots."""
        shares = (share for lot, share in enumerate(self.statistics[part]) if lot not in out)
        return Statistics.total(shares).covariances()

    def reduced(self, reductions: Sequence[Reduction]) -> "Survey":
        blocks = (self.features[rows].to(self.device) for rows in row_blocks(*self.features.shape))
        held = self.validation
        held = held and replace(held, features=reduce(reductions, held.features))
        features = torch.cat([reduce(reductions, block).cpu() for block in blocks])
        return replace(self, features=features, validation=held)

    def training_rows(self, out: Out) -> Tensor:
        return (~torch.isin(self.lots, torch.tensor(out, dtype=torch.long))).nonzero()[:, 0]

    def folds(self, among: Tensor | None = None) -> Iterator[Fold]:
        """A fold per lot. With too few identities, all are scored as they were fitted."""
        among = torch.arange(len(self.lots)) if among is None else among
        if self.validation is not None or not self.holds_out:
            yield self.validation or self.fold((), among)
        else:
            for lot in self.lots.unique().tolist():
                yield self.fold((lot,), among[self.lots[among] == lot])

    def fold(self, out: Out, rows: Tensor, limit: int = recipe.FOLD_ROWS) -> Fold:
        rows = rows[some_rows(self.labels[rows], limit, seed=0)]
        return Fold(out, self.features[rows].to(self.device), self.labels[rows])

    @property
    def holds_out(self) -> bool:
        enough = len(self.labels.paired_identities()) >= recipe.LEAST_IDENTITIES
        return enough or self.validation is not None

    def unevenness(self, part: int, reduction: Reduction) -> float:
        """Σ₁'s mean squared eigenvalue over its squared mean: 1 if it is a sphere.

        Products of different lots' sums measure only what repeats from one identity to another.
        """
        k, lots = reduction.rank, self.statistics[part]
        sums = torch.stack([share.pairs[0, :k, :k] for share in lots]).double()
        traces = sums.diagonal(0, 1, 2).sum(1)
        products = sums.sum(0).square().sum() - sums.square().sum()
        sizes = traces.sum().square() - traces.square().sum()
        spanned = reduction.width if k >= len(self.labels) - 1 else k
        return float(spanned * products / sizes) if sizes > 0 else 1.0


def reduce(reductions: Sequence[Reduction], x: Tensor) -> Tensor:
    return join([reduction(x) for reduction in reductions])


def precision(folds: Iterable[Fold], metrics: Iterable[MCEKISS]) -> Tensor:
    """Mean AP per identity, over as many folds as there are metrics."""
    return torch.cat([fold.precision(m) for fold, m in zip(folds, metrics, strict=False)])


def improves(new: Tensor, old: Tensor, errors: float = recipe.SOME_EVIDENCE) -> bool:
    """Whether per-identity scores rise by more than so many standard errors of the difference."""
    gain = new - old
    error = gain.std() / len(gain) ** 0.5 if len(gain) > 1 else 0.0
    return bool(gain.mean() > errors * error + recipe.LEAST_GAIN)
