"""Exact nearest neighbours by inner product, a tile at a time."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from ..core.embedding import row_blocks
from ..core.precision import full_precision, inner

GROUP = 32
TILE = 1 << 22


def largest(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k largest of each column of scores (G, B), best first: values and rows, both (B, k).

    The k best lie in the k groups of rows with the best maxima, and a maximum is far cheaper than
    a selection.
    """
    size, width = scores.shape
    if size < 4 * k * GROUP:
        values, rows = scores.T.topk(min(k, size))
        return values, rows
    whole = size // GROUP * GROUP
    groups = scores[:whole].view(-1, GROUP, width).amax(1).T.contiguous().topk(k).indices
    rows = (groups[:, :, None] * GROUP + torch.arange(GROUP, device=scores.device)).flatten(1)
    rest = torch.arange(whole, size, device=scores.device).expand(width, -1)
    rows = torch.cat([rows, rest], 1)
    values, best = scores.T.gather(1, rows).topk(k)
    return values, rows.gather(1, best)


def products(gallery: Tensor, query: Tensor) -> Tensor:
    """Every gallery vector's inner product with every query vector: (G, Q)."""
    if len(query) == 1 and gallery.device.type == "cpu" and gallery.numel() > 1 << 22:
        # NumPy's matrix-vector product runs at the memory's speed; torch's uses one core.
        return torch.from_numpy(gallery.detach().numpy() @ query[0].detach().numpy())[:, None]
    return inner(gallery, query)


def nearest(
    query: Tensor,
    blocks: Sequence[Tensor],
    k: int,
    multiply: Callable[[Tensor, Tensor], Tensor] = products,
) -> tuple[Tensor, Tensor]:
    """For queries (Q, R), the k rows of the blocks with the largest inner products: (Q, k)."""
    results = []
    with full_precision(blocks[0].device):
        for batch in query.split(256):
            tiles = (x[rows] for x in blocks for rows in row_blocks(len(x), len(batch), TILE))
            scores: Iterable[Tensor] = (multiply(tile, batch) for tile in tiles)
            if sum(map(len, blocks)) * len(batch) <= TILE:
                # One selection for all blocks: NumPy's and torch's threads are slow to take turns.
                scores = [torch.cat(list(scores))]
            values, rows, start = [], [], 0
            for tile in scores:
                best, index = largest(tile, k)
                values.append(best)
                rows.append(index + start)
                start += len(tile)
            best, index = torch.cat(values, 1).topk(min(k, start))
            results.append((best, torch.cat(rows, 1).gather(1, index)))
    return torch.cat([best for best, _ in results]), torch.cat([rows for _, rows in results])
