"""CMC, mAP and mINP, from the ranks of the true matches alone."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.embedding import row_blocks
from ..core.labels import JUNK, Labels, check_length, encode, name_some
from ..core.threads import each

#: So many distances stay in a CPU's cache.
SORTED_AT_ONCE = 1 << 19


class Ranks(NamedTuple):
    """Per query: the rank of its first match (0 without one, -1 if it met a NaN), AP and INP."""

    first: Tensor
    ap: Tensor
    inp: Tensor


@dataclass(frozen=True)
class Matches:
    """Which gallery items count for which query, by the Market-1501 rule.

    Junk is left out of the gallery. So, for each query, is its own identity seen by its own camera
    or in its own group.
    """

    query_ids: Tensor
    gallery_ids: Tensor
    #: Pairs of query and gallery codes; an own-identity item that agrees on any does not count.
    exclusions: dict[str, tuple[Tensor, Tensor]]

    @classmethod
    def of(
        cls,
        shape: tuple[int, ...],
        ids: tuple[Labels, Labels],
        cameras: tuple[Labels | None, Labels | None] = (None, None),
        groups: tuple[Labels | None, Labels | None] = (None, None),
    ) -> Matches:
        if 0 in shape:
            raise ValueError(f"expected queries and a gallery, got {shape[0]} and {shape[1]} items")
        codes = {}
        for name, (query, gallery) in {"ids": ids, "cameras": cameras, "groups": groups}.items():
            if (query is None) != (gallery is None):
                raise ValueError(
                    f"give {name} for both the queries and the gallery, or for neither"
                )
            if query is not None:
                check_length(query, shape[0], f"query {name}")
                check_length(gallery, shape[1], f"gallery {name}")
                q, g = encode(query, gallery, name=name, junk=name == "ids")
                codes[name] = (q, g)
        return cls(*codes.pop("ids"), codes)

    @cached_property
    def _by_identity(self) -> tuple[Tensor, Tensor]:
        return self.gallery_ids.sort()

    def own_identity(self, rows: slice) -> tuple[Tensor, Tensor, Tensor]:
        """Gallery columns of each query's identity, padded: (columns, present, true match)."""
        ids = self.query_ids[rows]
        ordered, order = self._by_identity
        start = torch.searchsorted(ordered, ids)
        count = (torch.searchsorted(ordered, ids, right=True) - start) * (ids != JUNK)
        place = torch.arange(max(int(count.max()), 1))
        columns = order[(start[:, None] + place).clamp_max(len(order) - 1)]
        true = present = place < count[:, None]
        for query, gallery in self.exclusions.values():
            true = true & (query[rows, None] != gallery[columns])
        return columns, present, true

    def rank(self, distances: Tensor, rows: slice, trapezoid: bool = False) -> Ranks:
        """Score the given queries' rows of the distance matrix. Ties count against a match."""
        columns, present, true = (x.to(distances.device) for x in self.own_identity(rows))
        own = distances.gather(1, columns).masked_fill_(~present, torch.inf)
        own, order = own.sort(1)
        true, present = true.gather(1, order), present.gather(1, order)
        keep = self.gallery_ids != JUNK
        nearer, invalid = count_at_most(distances, own, None if keep.all() else keep)
        own_nearer = present.cumsum(1).gather(1, torch.searchsorted(own, own, right=True) - 1)
        found = true.cumsum(1).double()
        rank = (found + nearer - own_nearer).clamp_min_(1)
        precision = found / rank
        if trapezoid:
            precision = (precision + torch.where(rank > 1, (found - 1) / (rank - 1), 1.0)) / 2
        total = found[:, -1]
        first = torch.where(true, rank, torch.inf).amin(1).nan_to_num(posinf=0).long()
        ap = (precision * true).sum(1) / total
        inp = total / (rank * true).amax(1)
        return Ranks(first.masked_fill_(invalid, -1).cpu(), ap.cpu(), inp.cpu())

    def check(self, ranks: Ranks) -> None:
        invalid = (ranks.first < 0).nonzero()[:, 0].tolist()
        if invalid:
            raise ValueError(f"distances hold NaN in rows {name_some(invalid)}")
        if ranks.first.any():
            return
        if not torch.isin(self.query_ids[self.query_ids != JUNK], self.gallery_ids).any():
            raise ValueError("no query's id occurs in the gallery, so there is nothing to score")
        rules = " and ".join(f"same-{name[:-1]}" for name in self.exclusions)
        raise ValueError(
            f"the {rules} rule leaves no query with a match: the camera rule drops gallery items "
            "with the query's id and camera (likewise its group). With one camera, pass no cameras"
        )


def count_at_most(values: Tensor, limits: Tensor, keep: Tensor | None) -> tuple[Tensor, Tensor]:
    """Per row, how many kept values are <= each limit, (B, M), and whether it holds a NaN, (B,)."""
    if values.device.type != "cpu":
        ordered = (values if keep is None else values[:, keep.to(values.device)]).sort(1).values
        return torch.searchsorted(ordered, limits, right=True), values.amax(1).isnan()

    # NumPy sorts values with vector instructions, many times faster than torch does on a CPU.
    def count(rows: slice) -> tuple[Tensor, Tensor]:
        block = values.numpy()[rows]
        ordered = np.array(block, order="C") if keep is None else block.compress(keep.numpy(), 1)
        ordered.sort(axis=1)
        invalid = np.isnan(ordered[:, -1:].sum(1) if keep is None else block.max(1))
        counts = torch.searchsorted(torch.from_numpy(ordered), limits[rows], right=True)
        return counts, torch.from_numpy(invalid)

    blocks = row_blocks(len(values), values.shape[1], SORTED_AT_ONCE)
    counts, invalid = zip(*each(count, blocks, values.device), strict=True)
    return torch.cat(counts), torch.cat(invalid)
