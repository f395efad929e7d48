"""k-reciprocal re-ranking (Zhong, Zheng, Cao and Li, CVPR 2017) on sparse neighbour lists."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.embedding import Embedding, Metric, distance_blocks, embed_pair, row_blocks
from ..core.precision import full_precision, inner
from ..core.processes import gather_rows, own_share
from ..core.progress import track
from ..core.tensors import Matrix
from .neighbors import largest


@torch.no_grad()
def rerank(
    query: Matrix | Embedding,
    gallery: Matrix | Embedding,
    metric: Metric | None = None,
    *,
    k1: int = 20,
    k2: int = 6,
    weight: float = 0.3,
) -> Tensor:
    """Re-ranked distances (Q, G) from features (Q, D) and (G, D). No metric means Euclidean.

    The result is (1 − weight) · Jaccard distance + weight · distance scaled to [0, 1] per query.
    Each query's result depends on the other queries.
    """
    q, g = embed_pair(query, gallery, metric)
    result = q.vectors.new_empty((len(q), len(g)))
    if result.numel():
        blocks = distance_blocks(q, g, row_blocks(len(q), len(g)))
        for rows, block in Reranker(q, g, k1, k2, weight).blend(blocks):
            result[rows] = block
    return result


class _Sparse(NamedTuple):
    """Rows of a sparse matrix: row i's entries are those from starts[i] to starts[i + 1]."""

    starts: Tensor
    columns: Tensor
    values: Tensor

    @classmethod
    def of(cls, rows: Tensor, columns: Tensor, values: Tensor, size: int) -> _Sparse:
        """From entries that are sorted by row."""
        edges = torch.arange(size + 1, device=rows.device)
        return cls(torch.searchsorted(rows, edges), columns, values)

    def take(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The entries of the given rows: each one's position in `rows`, its column and value."""
        first = self.starts[rows]
        counts = self.starts[rows + 1] - first
        owner = torch.repeat_interleave(counts)
        entry = (first + counts - counts.cumsum(0)).index_select(0, owner)
        entry += torch.arange(len(owner), device=rows.device)
        return owner, self.columns.index_select(0, entry), self.values.index_select(0, entry)


class Reranker:
    """Holds every item's weighted k-reciprocal neighbours, and re-ranks blocks of distances."""

    def __init__(
        self,
        query: Embedding,
        gallery: Embedding,
        k1: int = 20,
        k2: int = 6,
        weight: float = 0.3,
        distributed: bool = False,
    ) -> None:
        if k1 < 1 or k2 < 1 or not 0 <= weight <= 1:
            raise ValueError(f"expected k1, k2 >= 1 and weight in [0, 1], got {k1}, {k2}, {weight}")
        pool = Embedding(torch.cat([query.vectors, gallery.vectors]), query.weights)
        size, self.weight = len(pool), weight
        with full_precision(pool.vectors.device):
            lists, self.low, self.span = _neighbor_lists(pool, max(k1 + 1, k2), distributed)
            rows, columns = _reciprocal_sets(lists[:, : k1 + 1], round(k1 / 2))
            distances = _listed_distances(pool, rows, columns)
        values = torch.exp((self.low[rows] - distances) / self.span[rows])
        values /= values.new_zeros(size).index_add_(0, rows, values)[rows]
        rows, columns, values = _averaged(_Sparse.of(rows, columns, values, size), lists[:, :k2])
        cut = int((rows < len(query)).sum())
        self.queries = _Sparse.of(rows[:cut], columns[:cut], values[:cut], len(query))
        shared, order = columns[cut:].sort(stable=True)
        self.holders = _Sparse.of(shared, rows[cut:][order] - len(query), values[cut:][order], size)

    def blend(self, blocks: Iterable[tuple[slice, Tensor]]) -> Iterator[tuple[slice, Tensor]]:
        """Turn blocks of query-to-gallery distances into re-ranked ones, in place."""
        for rows, block in blocks:
            scale = self.weight / self.span[rows, None]
            block.mul_(scale).add_(1 - self.weight - self.low[rows, None] * scale)
            queries = torch.arange(rows.start, rows.stop, device=block.device)
            for piece in row_blocks(len(block), block.shape[1], 1 << 21):
                self._subtract_overlap(block[piece], queries[piece])
            yield rows, block

    def _subtract_overlap(self, block: Tensor, queries: Tensor) -> None:
        """J = 1 − s / (2 − s), where s = Σ min(V_q, V_g) is zero for most pairs."""
        query, neighbors, query_values = self.queries.take(queries)
        owner, gallery, values = self.holders.take(neighbors)
        index = (query * block.shape[1]).index_select(0, owner).add_(gallery)
        values.clamp_max_(query_values.index_select(0, owner))
        overlap = block.new_zeros(block.numel()).scatter_add_(0, index, values)
        block.view(-1).addcdiv_(overlap, overlap - 2, value=1 - self.weight)


def _neighbor_lists(pool: Embedding, k: int, distributed: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Each item's k nearest, itself first, and its least distance and range of distances."""
    queries, gallery, norms = pool.query_vectors(), pool.gallery_vectors(), pool.norms()
    blocks = row_blocks(len(pool), len(pool), max(1 << 22, 192 * len(pool)))
    lists = [norms.new_empty((0, min(k, len(pool))), dtype=torch.long)]
    bounds = [norms.new_empty((0, 2))]
    for rows in track(blocks[own_share(len(blocks), distributed)], "finding neighbours"):
        scores = inner(gallery, queries[rows])
        farthest = norms[rows] - scores.amin(0)
        scores[rows].diagonal().fill_(torch.inf)
        best, index = largest(scores, k)
        lists.append(index)
        bounds.append(torch.stack([(norms[rows] - best[:, 1]).clamp_max(0), farthest], 1))
    low, high = gather_rows(torch.cat(bounds), distributed).T
    span = (high - low).clamp_min(torch.finfo(high.dtype).tiny)
    return gather_rows(torch.cat(lists), distributed), low, span


def _reciprocal(lists: Tensor) -> Tensor:
    """The lists, with -1 where the neighbour does not list the item in return."""
    short = lists.int()
    own = torch.arange(len(lists), device=lists.device, dtype=torch.int32)[:, None, None]
    blocks = row_blocks(len(lists), lists.shape[1] ** 2, 1 << 20)
    return lists.where(torch.cat([(short[lists[b]] == own[b]).any(2) for b in blocks]), -1)


def _reciprocal_sets(lists: Tensor, half: int) -> tuple[Tensor, Tensor]:
    """The expanded sets R*, as (item, member) pairs sorted by item."""
    size = len(lists)
    full, near = _reciprocal(lists), _reciprocal(lists[:, : half + 1])
    keys = []
    for rows in row_blocks(size, size, 1 << 24):
        item, place = (full[rows] >= 0).nonzero().T
        member = full[rows][item, place]
        # One column more, where the -1 that pads the lists lands.
        inside = lists.new_zeros((rows.stop - rows.start, size + 1), dtype=torch.bool)
        inside[item, member] = True
        offered = near[member]
        known, real = inside[item[:, None], offered], offered >= 0
        joins = (3 * known.sum(1) > 2 * real.sum(1))[:, None] & real & ~known
        start = (item + rows.start) * size
        keys.append(torch.cat([start + member, (start[:, None] + offered)[joins]]).unique())
    pairs = torch.cat(keys)
    return pairs // size, pairs % size


def _listed_distances(pool: Embedding, rows: Tensor, columns: Tensor) -> Tensor:
    blocks = row_blocks(len(rows), pool.vectors.shape[1], 1 << 19)
    return torch.cat([pool[rows[block]].paired(pool[columns[block]]) for block in blocks])


def _averaged(matrix: _Sparse, lists: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row replaced by the mean of the rows in its list: rows, columns and values."""
    size, k = lists.shape
    keys, sums = [], []
    for rows in row_blocks(size, 1, 4096):
        owner, columns, values = matrix.take(lists[rows].flatten())
        unique, inverse = ((owner // k + rows.start) * size + columns).unique(return_inverse=True)
        keys.append(unique)
        sums.append(values.new_zeros(len(unique)).scatter_add_(0, inverse, values))
    pairs = torch.cat(keys)
    return pairs // size, pairs % size, torch.cat(sums) / k
