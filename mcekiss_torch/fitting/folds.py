"""Rehearsals of a search: galleries that mix training rows with rows the metric never saw."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ..core.embedding import row_blocks
from ..core.pairs import PairLabels, sample_rows
from ..core.tensors import join
from ..evaluation.ranking import Matches
from ..metric import Reduction
from ..metric.statistics import Statistics
from . import recipe

#: The lot that a metric is not fitted on, if any.
Out = int | None


def seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def some_rows(labels: PairLabels, limit: int, seed: int = 0) -> Tensor:
    """All the rows in order, or a sample of at most `limit` with several of each identity."""
    if len(labels) <= limit:
        return torch.arange(len(labels))
    each = max(recipe.ROWS_PER_IDENTITY, limit // len(labels.ids.unique()))
    return sample_rows(labels, limit, seeded(seed), each).sort().values


@dataclass(frozen=True)
class Fold:
    """Rows to search, under a metric that was fitted without the lot `out`.

    The first `held` rows are of identities that it never saw. Those up to `queries` are later
    photos of identities that it knows. The rest are rows that it was fitted on.
    """

    out: Out
    features: Tensor
    labels: PairLabels
    #: Each row's number among those that the fit was given.
    rows: Tensor
    held: int
    queries: int

    @classmethod
    def of_unseen(cls, out: Out, features: Tensor, labels: PairLabels) -> Fold:
        return cls(out, features, labels, torch.arange(len(labels)), len(labels), len(labels))

    @cached_property
    def alone(self) -> Fold:
        """Only the identities that the metric never saw."""
        return Fold.of_unseen(self.out, self.features[: self.held], self.labels[: self.held])

    @cached_property
    def masks(self) -> tuple[Tensor, Tensor]:
        """The queries' same-person and different-person pairs: both (Q, N)."""
        same, different = self.labels[: self.queries].masks(self.labels)
        same.diagonal().fill_(False)
        return same.to(self.features.device), different.to(self.features.device)

    @cached_property
    def _matches(self) -> Matches:
        ids, cameras, groups = self.labels.ids, self.labels.cameras, self.labels.groups
        apart = {"cameras": cameras, "groups": torch.arange(len(ids)) if groups is None else groups}
        rules = {name: (x[: self.queries], x) for name, x in apart.items() if x is not None}
        return Matches(ids[: self.queries], ids, rules)

    def stretched(self, factor: float) -> Fold:
        """A harder fold: each row lies so many times further from its identity's mean."""
        identity = self.labels.classes[0][1].to(self.features.device)
        sums = torch.zeros_like(self.features).index_add_(0, identity, self.features)
        means = sums[identity] / identity.bincount()[identity, None]
        return replace(self, features=means.lerp(self.features, factor))

    def counted(self, distances: Tensor) -> Tensor:
        """Distances (Q, N), infinite where a pair does not count."""
        return distances.masked_fill(~(self.masks[0] | self.masks[1]), torch.inf)

    def precision(self, distances: Tensor) -> Tensor:
        """Each queried identity's mean AP, from distances (Q, N). The held-out ones come first."""
        ranks, ids = self._matches.rank(self.counted(distances), slice(None)), self.labels.ids
        order = ids[: self.queries] + (ids.max() + 1) * (torch.arange(self.queries) >= self.held)
        identity = order[ranks.first > 0].unique(return_inverse=True)[1]
        return identity.bincount(ranks.ap[ranks.first > 0]) / identity.bincount()


@dataclass(frozen=True)
class Survey:
    """Some of the training rows, on the CPU, and once they are reduced the statistics of all."""

    features: Tensor
    labels: PairLabels
    numbers: Tensor
    lots: Tensor
    #: Rows that are also left out with the lot before theirs, to stand for later photos.
    spared: Tensor
    device: torch.device
    #: Rows of other people, which take the place of the folds.
    validation: Fold | None
    #: Per part and lot, over the part's components and the first columns of its sketch.
    statistics: Sequence[Sequence[Statistics]] = ()
    #: Makes one part's statistics from some of the rows.
    summed: Callable[[int, Tensor], Statistics] | None = None

    def covariances(self, part: int, out: Out = None) -> Tensor:
        """Σ₁ and Σ₀ of the rows that are not left out."""
        shares = dict(enumerate(self.statistics[part]))
        if out is not None and self.summed is not None:
            stay = (self.lots == self._after(out)) & ~self.spared
            shares[self._after(out)] = self.summed(part, stay.nonzero()[:, 0])
            del shares[out]
        return Statistics.total(shares.values()).covariances()

    def reduced(self, reductions: Sequence[Reduction]) -> Survey:
        blocks = (self.features[rows].to(self.device) for rows in row_blocks(*self.features.shape))
        held = self.validation
        held = held and replace(held, features=reduce(reductions, held.features))
        features = torch.cat([reduce(reductions, block).cpu() for block in blocks])
        return replace(self, features=features, validation=held)

    def training_rows(self, out: Out) -> Tensor:
        if out is None:
            return torch.arange(len(self.lots))
        later = self.spared & (self.lots == self._after(out))
        return ((self.lots != out) & ~later).nonzero()[:, 0]

    def folds(self, among: Tensor | None = None, trained: int = 0) -> Iterator[Fold]:
        """A fold per lot, with as many training rows as queries, or up to `trained` if more.

        With too few identities, all are scored as they were fitted.
        """
        among = torch.arange(len(self.lots)) if among is None else among
        if self.outs() == [None]:
            yield self.validation or self.pooled(recipe.FOLD_ROWS)
            return
        for out in self.lots.unique().tolist():
            lots = self.lots[among]
            held = self.some(among[lots == out], recipe.FOLD_ROWS)
            known = self.some(among[lots == self._after(out)], recipe.FOLD_ROWS)
            later, earlier = known[self.spared[known]], known[~self.spared[known]]
            others = among[(lots != out) & (lots != self._after(out))]
            others = self.some(others, max(len(held) + len(later), trained) - len(earlier))
            rows = torch.cat([held, later, earlier, others])
            x = self.features[rows].sub_(self.origin(out)).to(self.device)
            queries = len(held) + len(later)
            yield Fold(out, x, self.labels[rows], self.numbers[rows], len(held), queries)

    def origin(self, out: Out) -> Tensor | float:
        """Where reduced rows would be centred if these had not helped to centre them."""
        if out is None or not self.statistics:
            return 0.0
        shares = torch.full((len(self.lots),), -1 / len(self.lots), dtype=self.features.dtype)
        rows = self.training_rows(out)
        shares[rows] += 1 / len(rows)
        return shares @ self.features

    def outs(self) -> list[Out]:
        """What each fold's metric is fitted without."""
        return self.lots.unique().tolist() if self.holds_out and not self.validation else [None]

    def pooled(self, limit: int) -> Fold:
        rows = some_rows(self.labels, limit)
        return Fold.of_unseen(None, self.features[rows].to(self.device), self.labels[rows])

    def some(self, rows: Tensor, limit: int) -> Tensor:
        return rows[some_rows(self.labels[rows], max(limit, 0))]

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

    def _after(self, lot: int) -> int:
        return (lot + 1) % (int(self.lots.max()) + 1)


def reduce(reductions: Sequence[Reduction], x: Tensor) -> Tensor:
    return join([reduction(x) for reduction in reductions])
