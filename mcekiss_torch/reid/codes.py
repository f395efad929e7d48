"""Wide gallery vectors in a byte a number. Each row ends with its step and its last number."""

import torch
from torch import Tensor

from ..core.embedding import byte_steps, row_blocks
from ..core.precision import inner
from ..evaluation.neighbors import products

TAIL_BYTES = 8
#: Codes become floats so many at a time, in one buffer that stays in a CPU's cache.
TILE = 1 << 20


def encode(vectors: Tensor) -> Tensor:
    """Gallery vectors (N, R + 1) -> int8 (N, R + 8)."""
    body, last = vectors.float().tensor_split([-1], 1)
    step = byte_steps(body)
    codes = (body / step).round_().to(torch.int8)
    return torch.cat([codes, torch.cat([step, last], 1).view(torch.int8)], 1)


def decode(block: Tensor) -> Tensor:
    """A block's vectors, whether it is coded or not."""
    if block.is_floating_point():
        return block
    step, last = _tail(block)
    return torch.cat([block[:, :-TAIL_BYTES] * step, last], 1)


def block_products(block: Tensor, queries: Tensor) -> Tensor:
    """Inner products (G, Q) of a block's vectors, coded or not, with query vectors."""
    if block.is_floating_point():
        return products(block, queries.to(block))
    (step, last), queries = _tail(block), queries.to(block.device, torch.float32)
    body = queries[:, :-1].contiguous()
    codes = block[:, :-TAIL_BYTES]
    tiles = [codes[rows] for rows in row_blocks(len(codes), codes.shape[1], TILE)]
    buffer = body.new_empty(tiles[0].shape)
    sums = [inner(buffer[: len(tile)].copy_(tile), body) for tile in tiles]
    return torch.cat(sums).mul_(step).addcmul_(last, queries[:, -1])


def _tail(block: Tensor) -> tuple[Tensor, ...]:
    return block[:, -TAIL_BYTES:].flatten().clone().view(torch.float32).view(-1, 2).split(1, 1)
