"""Matrices of features or distances: accepting a user's, and the simplest operations on rows."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .labels import name_some
from .precision import at_least_float32

#: A tensor, an array or nested lists.
Matrix = Any


def as_matrix(values: Matrix, name: str = "features") -> Tensor:
    """A two-dimensional tensor in float32 or better, sharing memory where it can."""
    if not isinstance(values, Tensor):
        array = np.ascontiguousarray(values)
        if array.dtype.kind not in "fiub":
            raise ValueError(f"expected {name} to be real numbers, got {array.dtype}")
        with warnings.catch_warnings():
            # Read-only arrays are fine: nothing here writes to its input.
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            values = torch.from_numpy(array)
    if values.ndim != 2:
        raise ValueError(f"expected {name} with two dimensions, got shape {tuple(values.shape)}")
    return at_least_float32(values)


def unit_rows(x: Tensor) -> Tensor:
    """Rows scaled to length 1. A zero row stays zero, with a finite gradient."""
    norms = torch.linalg.vector_norm(x, dim=1, keepdim=True)
    return x / torch.where(norms > 0, norms, 1)


def signed_root(x: Tensor) -> Tensor:
    """The root of |x|, with x's sign. Its gradient at zero is zero, not NaN."""
    return x.sign() * torch.where(x == 0, 1, x.abs()).sqrt()


def join(columns: Sequence[Tensor]) -> Tensor:
    return columns[0] if len(columns) == 1 else torch.cat(list(columns), 1)


def cat[Columns: tuple[Tensor, ...]](blocks: Sequence[Columns]) -> Columns:
    """Named tuples of tensors, joined field by field."""
    return type(blocks[0])(*(torch.cat(column) for column in zip(*blocks, strict=True)))


def check_finite(matrix: Tensor, name: str = "features") -> None:
    # A row's sum is not finite if any entry is not, and needs no copy of the matrix.
    suspects = (~matrix.detach().sum(1).isfinite()).nonzero()[:, 0]
    rows = suspects[~matrix[suspects].isfinite().all(1)].tolist()
    if rows:
        raise ValueError(f"{name} hold NaN or infinity in rows {name_some(rows)}")
