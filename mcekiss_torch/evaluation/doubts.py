"""Labels that look wrong and individuals that look like one, to a metric that never saw them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from .shortlists import Shortlist, identity_distances, usual_softness

#: Two identities are doubted if one leads the other's searches by this, less the second for each
#: deviation that it is farther from them than their own.
DUPLICATE_LEAD, APART_COST = 1.2, 2.0
MOST_LISTED = 20


class Doubt(NamedTuple):
    strength: float
    #: The row in doubt, and the nearest row of the identity that it resembles.
    row: int
    match: int


@dataclass(frozen=True)
class Doubts:
    """The strongest doubts first, from so many `checked` rows."""

    checked: int = 0
    labels: list[Doubt] = field(default_factory=list)
    duplicates: list[Doubt] = field(default_factory=list)

    @classmethod
    def of(cls, distances: Tensor, ids: Tensor, groups: Tensor | None, rows: Tensor) -> Doubts:
        """From distances (Q, G) and the G rows' labels and numbers. The first Q are the queries."""
        identity, count = ids.unique(return_inverse=True)[1], len(distances)
        own, distances = identity[:count], distances.cpu()
        softness, same = usual_softness(distances), own[:, None] == identity
        with_group = distances.masked_fill(rows[:count, None] == rows, torch.inf)
        groups = rows if groups is None else groups
        distances = distances.masked_fill(same & (groups[:count, None] == groups), torch.inf)
        found, closest = (
            identity_distances(x, identity, softness) for x in (distances, with_group)
        )
        others = found.scatter(1, own[:, None], torch.inf)
        known = others.where(others.isfinite(), torch.nan)
        middle = known.nanmean(1, keepdim=True)
        deviation = (known - middle).square().nanmean().sqrt().clamp_min(1e-30)
        home = found.gather(1, own[:, None])[:, 0]

        def doubt(strength: Tensor, queries: Tensor, resembled: Tensor) -> Doubt:
            block = distances[queries].where(identity == resembled, torch.inf)
            query, match = divmod(int(block.argmin()), len(identity))
            return Doubt(float(strength), int(rows[queries[query]]), int(rows[match]))

        nearest, resembled = others.min(1)
        # A photo's own group vouches for it only by half, since a whole burst can be misfiled.
        at_home = torch.stack([home, closest.gather(1, own[:, None])[:, 0]]).nan_to_num(
            posinf=torch.nan
        )
        surprise = ((at_home.nanmean(0) - nearest) / deviation).nan_to_num(0, 0, 0)
        labels = [doubt(surprise[i], i[None], resembled[i]) for i in _strongest(surprise)]

        people, person = own.unique(return_inverse=True)
        members = (person == torch.arange(len(people))[:, None]).to(found)
        members /= members.sum(1, keepdim=True)
        mean = members @ ((known - middle) / deviation).nan_to_num(0)
        best = Shortlist.of(mean.scatter_(1, people[:, None], torch.inf))
        other = best.identities[:, 0].clamp_max(found.shape[1] - 1)
        apart = (others.gather(1, other[person, None])[:, 0] - home) / deviation
        strength = best.leads(0, 1)[:, 0] - APART_COST * members @ apart.nan_to_num(0, 0, 0)
        duplicates = [
            doubt(strength[i], members[i].nonzero()[:, 0], other[i])
            for i in _strongest(strength - DUPLICATE_LEAD)
        ]
        return cls(count, labels, duplicates)

    @classmethod
    def total(cls, shares: Iterable[Doubts]) -> Doubts:
        checked, labels, duplicates = 0, [], []
        for share in shares:
            checked += share.checked
            labels += share.labels
            duplicates += share.duplicates
        return cls(checked, *(sorted(x, reverse=True)[:MOST_LISTED] for x in (labels, duplicates)))


def _strongest(strengths: Tensor) -> Tensor:
    order = strengths.nan_to_num(0).argsort(descending=True)[:MOST_LISTED]
    return order[strengths[order] > 0]
