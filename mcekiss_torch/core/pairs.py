"""Which pairs of rows count as one person, and which as two."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from .labels import JUNK


@dataclass(frozen=True)
class PairLabels:
    """Integer codes per row. A same-person pair counts if it crosses cameras and groups."""

    ids: Tensor
    cameras: Tensor | None = None
    groups: Tensor | None = None
    #: Whether different-person pairs must cross the cameras too, which are then 0 and 1.
    across: bool = False

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: Tensor | slice) -> PairLabels:
        cameras, groups = (None if x is None else x[rows] for x in (self.cameras, self.groups))
        return PairLabels(self.ids[rows], cameras, groups, self.across)

    def masks(self, other: PairLabels | None = None) -> tuple[Tensor, Tensor]:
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

    def usable(self) -> PairLabels:
        """Without the cameras if requiring two would cost most identities their pairs.

        With just two cameras one queries the other, so no pair within a camera is ever ranked.
        """
        free = replace(self, cameras=None)
        if self.cameras is None or 2 * len(self.paired_identities()) < len(
            free.paired_identities()
        ):
            return free
        names, cameras = self.cameras.unique(return_inverse=True)
        return replace(self, cameras=cameras, across=len(names) == 2)


def sample_rows(labels: PairLabels, limit: int, generator: torch.Generator, each: int) -> Tensor:
    """At most `limit` rows: random identities with up to `each` rows, spread over cameras."""
    identity = labels.classes[0][1]
    identities = int(identity.max()) + 1
    order = torch.randperm(len(labels), generator=generator)
    # One row of every camera and group comes before the second of any, so the sample has pairs.
    order = order[turns(labels.classes[-1][1][order]).argsort(stable=True)]
    order = order[turns(identity[order]) < each]
    place = torch.randperm(identities, generator=generator)[identity]
    place += identities * (labels.partners == 0)
    return order[place[order].argsort(stable=True)[:limit]]


def turns(classes: Tensor) -> Tensor:
    """How many earlier rows are in each row's class."""
    ordered, order = classes.sort(stable=True)
    earlier = torch.arange(len(classes)) - torch.searchsorted(ordered, ordered)
    return torch.empty_like(earlier).scatter_(0, order, earlier)
