"""Exact nearest neighbours by inner product, a tile at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from ..core.embedding import row_blocks
from ..core.precision import full_precision, inner
from ..core.threads import each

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
    if len(query) == 1 and gallery.device.type == "cpu":
        # NumPy's runs at the memory's speed; for narrow vectors, torch's at half of it.
        sums = np.vecdot(gallery.detach().numpy(), query.detach().numpy())
        return torch.from_numpy(sums[:, None])
    return inner(gallery, query)


def nearest(
    query: Tensor,
    blocks: Sequence[Tensor],
    k: int,
    multiply: Callable[[Tensor, Tensor], Tensor] = products,
) -> tuple[Tensor, Tensor]:
    """For queries (Q, R), the k rows of the blocks with the largest inner products: (Q, k)."""

    def search(batch: Tensor, tile: Tensor) -> tuple[Tensor, Tensor]:
        return largest(multiply(tile, batch), k)

    results, device = [], blocks[0].device
    with full_precision(device):
        for batch in query.split(256):
            tiles = [x[rows] for x in blocks for rows in row_blocks(len(x), len(batch), TILE)]
            found = each(partial(search, batch), tiles, device)
            starts = accumulate(map(len, tiles), initial=0)
            rows = [own + start for (_, own), start in zip(found, starts, strict=False)]
            values = torch.cat([own for own, _ in found], 1)
            best, index = values.topk(min(k, values.shape[1]))
            results.append((best, torch.cat(rows, 1).gather(1, index)))
    return torch.cat([best for best, _ in results]), torch.cat([rows for _, rows in results])
