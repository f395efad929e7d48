"""The fitted, fixed map from one part's feature columns to the coordinates of its spectra."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core.parts import Span, consecutive
from ..core.precision import inner
from ..core.tensors import join, unit_rows


class Reduction(nn.Module):
    """Select columns, scale and centre them, scale each block to unit length, and project.

    A buffer that is None is a step left out. The principal components are `basis` times `grain`, a
    number per column. With `signs` and `leak`, a short random sketch of what they miss is appended,
    which lets a tail weigh all those directions without storing them.
    """

    BUFFERS: tuple[str, ...] = ("scale", "mean", "basis", "grain", "signs", "leak")
    scale: Tensor | None
    mean: Tensor | None
    basis: Tensor | None
    grain: Tensor | None
    signs: Tensor | None
    leak: Tensor | None

    def __init__(
        self, blocks: Sequence[Span], unit_blocks: bool = False, **buffers: Tensor | None
    ) -> None:
        super().__init__()
        self.blocks, self.unit_blocks = [(start, stop) for start, stop in blocks], unit_blocks
        self._spans = consecutive(stop - start for start, stop in self.blocks)
        for name in self.BUFFERS:
            self.register_buffer(name, buffers.get(name))

    @property
    def width(self) -> int:
        return self._spans[-1][1]

    @property
    def rank(self) -> int:
        return self.width if self.basis is None else self.basis.shape[0]

    @property
    def sketch_width(self) -> int:
        return 0 if self.leak is None else self.leak.shape[1]

    def settings(self) -> dict[str, Any]:
        return {"blocks": self.blocks, "unit_blocks": self.unit_blocks}

    def normalize(self, features: Tensor) -> Tensor:
        """(N, D) -> (N, width)."""
        blocks = []
        for (start, stop), (a, b) in zip(self.blocks, self._spans, strict=True):
            x = self._scaled(features[:, start:stop])
            if self.mean is not None:
                x = x - self.mean[a:b]
            blocks.append(unit_rows(x) if self.unit_blocks else x)
        return join(blocks)

    def forward(self, features: Tensor) -> Tensor:
        x = self.normalize(features)
        known = self._components(x)
        return known if self.leak is None else torch.cat([known, self._rest(x, known)], 1)

    def extra_repr(self) -> str:
        return f"{self.width} -> {self.rank}" + f" + {self.sketch_width}" * bool(self.sketch_width)

    def _scaled(self, block: Tensor) -> Tensor:
        return block if self.scale is None else block * self.scale

    def _components(self, x: Tensor) -> Tensor:
        if self.basis is None:
            return x
        return inner(x if self.grain is None else x * self.grain, self.basis.to(x.dtype))

    def _rest(self, x: Tensor, known: Tensor) -> Tensor:
        """The sketch of what the components miss, at its true length; without one, that length."""
        whole, inside = (torch.linalg.vector_norm(v, dim=1, keepdim=True) for v in (x, known))
        # Rounding sets the least length that can be told, and keeps the root's slope finite.
        rest = torch.maximum(whole**2 - inside**2, 1e-3 * whole**2 + 1e-30).sqrt()
        if self.signs is None or self.leak is None:
            return rest
        missed = sketch(x, self.signs, self.sketch_width) - known @ self.leak.to(x.dtype)
        length = torch.linalg.vector_norm(missed, dim=1, keepdim=True)
        return missed * (rest / torch.maximum(length, rest / 2))


def sketch(x: Tensor, signs: Tensor, width: int) -> Tensor:
    """Sum randomly signed columns into `width` buckets. Inner products are kept on average."""
    buckets = -(-signs.shape[0] // width)
    padded = F.pad(x * signs, (0, buckets * width - signs.shape[0]))
    return padded.unflatten(1, (buckets, width)).sum(1)
