"""Sorting rows into individuals, by SciPy's average linkage."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.embedding import Embedding, row_blocks
from ..core.extras import import_extra
from .neighbors import nearest

#: Linkage holds 8 n² bytes. More rows are first parted between so many nearest neighbours.
MOST_LINKED, NEIGHBORS = 13000, 10


def group(z: Embedding, limit: float, views: Sequence[Tensor] = (), penalty: float = 0) -> Tensor:
    """A number per row (N,). Two groups merge while their rows' mean distance is below `limit`.

    A distance is δ less the mean of both rows' offsets. Rows that are equal in any of the `views`,
    such as cameras, look alike anyway, and are set `penalty` farther apart.
    """
    hierarchy = import_extra("scipy.cluster.hierarchy", "cluster")
    z = replace(z, offsets=None if z.offsets is None else z.offsets / 2)
    found, count = torch.empty(len(z), dtype=torch.int64), 0
    for rows in _pieces(z, limit, hierarchy):
        own = np.zeros(1, dtype=np.int64)
        if len(rows) > 1:
            pairs = _pair_distances(z[rows], [view[rows] for view in views], penalty)
            least = pairs.min()  # Linkage takes no negative distances.
            pairs -= least
            own = hierarchy.fcluster(hierarchy.linkage(pairs, "average"), limit - least, "distance")
        found[rows] = torch.from_numpy(own).long() + count
        count += int(own.max()) + 1
    return found.unique(return_inverse=True)[1]


def _pair_distances(z: Embedding, views: Sequence[Tensor], penalty: float) -> np.ndarray:
    """From each row to the later ones, in one vector."""
    pairs, norms, done = np.empty(len(z) * (len(z) - 1) // 2), z.norms(), 0
    for rows in row_blocks(len(z), len(z), 1 << 22):
        later = slice(rows.start, None)
        block = z[rows].distances(z[later], norms[later])
        block = (block if z.offsets is None else block - z.offsets[rows, None]).cpu()
        if views:
            block += penalty * torch.stack([x[rows, None] == x[later] for x in views]).any(0)
        for i, row in enumerate(block.numpy(), 1):
            pairs[done : done + len(row) - i] = row[i:]
            done += len(row) - i
    return pairs


def _pieces(z: Embedding, limit: float, hierarchy: Any) -> Sequence[Tensor]:
    """Sets of rows to link on their own. The nearest pairs are the first to be kept together."""
    if len(z) <= MOST_LINKED:
        return [torch.arange(len(z))] if len(z) else []
    blocks = row_blocks(len(z), z.vectors.shape[1])
    gallery, edges = [z[rows].gallery_vectors() for rows in blocks], []
    for rows in blocks:
        products, others = nearest(z[rows].query_vectors(), gallery, 1 + NEIGHBORS)
        distances = z[rows].gallery_vectors()[:, -1:] - products
        first, place = (distances < limit).nonzero().T
        edges.append((distances[first, place], first + rows.start, others[first, place]))
    distances, first, second = (torch.cat(column).cpu() for column in zip(*edges, strict=True))
    sets, order = hierarchy.DisjointSet(range(len(z))), distances.argsort()
    for a, b in zip(first[order].tolist(), second[order].tolist(), strict=True):
        if sets.subset_size(a) + sets.subset_size(b) <= MOST_LINKED:
            sets.merge(a, b)
    return [torch.tensor(sorted(rows)) for rows in sets.subsets()]
