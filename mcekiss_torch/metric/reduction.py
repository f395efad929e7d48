"""The fitted, fixed map from one part's feature columns to the coordinates of its spectra."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core.embedding import row_blocks
from ..core.parts import Span, consecutive
from ..core.precision import inner
from .spectra import join, unit_rows


class Reduction(nn.Module):
    """Select columns, normalise, project on `basis`, multiply by `mixing`, scale to unit length.

    A buffer that is None is a step left out. With `rest_scale`, what the projection misses is
    appended: its length, or with `signs` and `leak` a short random sketch of that length. The
    sketch lets a tail weigh all those directions without storing them.
    """

    scale: Tensor | None
    mean: Tensor | None
    basis: Tensor | None
    mixing: Tensor | None
    rest_scale: Tensor | None
    signs: Tensor | None
    leak: Tensor | None

    def __init__(
        self,
        blocks: Sequence[Span],
        unit_input: bool = False,
        unit_blocks: bool = False,
        unit_output: bool = False,
        **buffers: Tensor | None,
    ) -> None:
        super().__init__()
        self.blocks = [(start, stop) for start, stop in blocks]
        self.unit_input, self.unit_blocks, self.unit_output = unit_input, unit_blocks, unit_output
        self._spans = consecutive(stop - start for start, stop in self.blocks)
        for name in ("scale", "mean", "basis", "mixing", "rest_scale", "signs", "leak"):
            self.register_buffer(name, buffers.get(name))

    @property
    def width(self) -> int:
        return self._spans[-1][1]

    @property
    def rank(self) -> int:
        return self.width if self.basis is None else self.basis.shape[0]

    @property
    def rest_width(self) -> int:
        return 0 if self.rest_scale is None else 1 if self.leak is None else self.leak.shape[1]

    def settings(self) -> dict[str, Any]:
        names = ("blocks", "unit_input", "unit_blocks", "unit_output")
        return {name: getattr(self, name) for name in names}

    def normalize(self, features: Tensor) -> Tensor:
        """(N, D) -> (N, width)."""
        blocks = []
        for (start, stop), (a, b) in zip(self.blocks, self._spans, strict=True):
            x = features[:, start:stop]
            if self.scale is not None:
                x = x * self.scale
            if self.unit_input:
                x = unit_rows(x)
            if self.mean is not None:
                x = x - self.mean[a:b]
            blocks.append(unit_rows(x) if self.unit_blocks else x)
        return join(blocks)

    def forward(self, features: Tensor) -> Tensor:
        x = self.normalize(features)
        known = x if self.basis is None else inner(x, self.basis.to(x.dtype))
        y = known if self.mixing is None else inner(known, self.mixing.to(x.dtype))
        if self.rest_scale is not None:
            whole, inside = (torch.linalg.vector_norm(v, dim=1, keepdim=True) for v in (x, known))
            # Rounding sets the least length that can be told, and keeps the root's slope finite.
            rest = torch.maximum(whole**2 - inside**2, 1e-3 * whole**2 + 1e-30).sqrt()
            if self.signs is not None and self.leak is not None:
                missed = sketch(x, self.signs, self.rest_width) - known @ self.leak.to(x.dtype)
                length = torch.linalg.vector_norm(missed, dim=1, keepdim=True)
                rest = missed * (rest / torch.maximum(length, rest / 2))
            y = torch.cat([y, rest * self.rest_scale], 1)
        return unit_rows(y) if self.unit_output else y

    def in_blocks(self, features: Tensor) -> Tensor:
        """`forward`, without a normalised copy of all the rows."""
        blocks = row_blocks(len(features), self.width, 1 << 22)
        return torch.cat([self(features[rows]) for rows in blocks])

    def extra_repr(self) -> str:
        return f"{self.width} -> {self.rank}" + f" + {self.rest_width}" * bool(self.rest_width)


def sketch(x: Tensor, signs: Tensor, width: int) -> Tensor:
    """Sum randomly signed columns into `width` buckets. Inner products are kept on average."""
    buckets = -(-signs.shape[0] // width)
    padded = F.pad(x * signs, (0, buckets * width - signs.shape[0]))
    return padded.unflatten(1, (buckets, width)).sum(1)


def compact(matrix: Tensor) -> Tensor:
    """Round a large matrix to half precision, so that a file holds it exactly in half the space."""
    if matrix.numel() > 1 << 18 and matrix.dtype == torch.float32:
        low, high = matrix.aminmax()
        if 1e-2 < max(high, -low) < 6e4:
            return matrix.contiguous().copy_(matrix.half())
    return matrix.contiguous()
