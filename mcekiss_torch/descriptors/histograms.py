"""Counting per-pixel codes in a grid of cells."""

import torch
from torch import Tensor


def cell_counts(codes: Tensor, cell: tuple[int, int], bins: int) -> Tensor:
    """Count whole-numbered codes (B, C, H, W) in each whole cell: uint8 (B, rows, columns, bins).

    The C channels share the bins. A cell must have fewer than 256 pixels.
    """
    rows, columns = codes.shape[2] // cell[0], codes.shape[3] // cell[1]
    y = torch.arange(rows * cell[0], device=codes.device) // cell[0]
    x = torch.arange(columns * cell[1], device=codes.device) // cell[1]
    first_bin = ((y[:, None] * columns + x) * bins).to(codes.dtype)
    # Torch's CPU conversion from float to int64 is several times slower than by way of int32.
    index = (codes[:, :, : len(y), : len(x)] + first_bin).int().long().flatten(1)
    counts = codes.new_zeros((len(codes), rows * columns * bins), dtype=torch.uint8)
    counts.scatter_add_(1, index, counts.new_ones(()).expand_as(index))
    return counts.view(len(codes), rows, columns, bins)
