"""Finding the inner layers of a network that describe appearance, and pooling them in stripes."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.pixels import Size
from ..core.tensors import signed_root

STRIPES = 8
#: A stripe is a Gaussian mean, with these deviations in image heights and widths. Soft edges
#: forgive a shifted crop, and the sides are mostly background.
STRIPE_HEIGHT, STRIPE_WIDTH = 0.07, 0.4
#: The layers of a network that keeps one resolution, as shares of its depth.
DEPTHS = (0.5, 0.75, 1.0)
#: Finer maps than this are a stem's, and hold little more than the pixels do.
LEAST_STRIDE, MOST_STRIDE = 3, 64
#: Class and register tokens, which come before the grid's.
MOST_EXTRA_TOKENS = 8


class Grid(NamedTuple):
    """How a layer's output lies over the image: `kind` is "chw", "hwc" or "tokens"."""

    kind: str
    height: int
    width: int

    @classmethod
    def of(cls, shape: Sequence[int], size: Size) -> Grid | None:
        """For a batch's output of this shape from images of this size, if it is a grid at all."""
        if len(shape) == 4:
            for kind, (h, w) in (("chw", shape[2:]), ("hwc", shape[1:3])):
                if min(h, w) > 1 and abs(w - h * size[1] / size[0]) < 1 + size[1] / size[0]:
                    return cls(kind, h, w)
        if len(shape) != 3:
            return None
        strides, roundings = range(2, MOST_STRIDE + 1), (math.floor, math.ceil)
        grids = [(to(size[0] / s), to(size[1] / s)) for to in roundings for s in strides]
        fitting = [(h, w) for h, w in grids if h > 1 and 0 <= shape[1] - h * w <= MOST_EXTRA_TOKENS]
        return cls("tokens", *max(fitting, key=math.prod)) if fitting else None

    def stripes(self, x: Tensor) -> Tensor:
        """Signed roots of the stripes' means, from top to bottom: (B, STRIPES * channels)."""
        if self.kind == "tokens":
            # A few tokens of a transformer are far longer than the rest.
            x = F.layer_norm(x[:, -self.height * self.width :], x.shape[2:])
            x = x.unflatten(1, (self.height, self.width))
        rows = _bells(1, self.width, STRIPE_WIDTH).to(x)[0] @ (
            x.permute(0, 2, 3, 1) if self.kind == "chw" else x
        )
        return signed_root((_bells(STRIPES, self.height, STRIPE_HEIGHT).to(x) @ rows).flatten(1))


def _bells(count: int, cells: int, deviation: float) -> Tensor:
    """Gaussian weights (count, cells) that are evenly spaced along a side, and each sum to 1."""
    centres, places = ((torch.arange(n) + 0.5) / n for n in (count, cells))
    return torch.softmax(-0.5 * ((places - centres[:, None]) / deviation) ** 2, 1)


def trunk[Value: Hashable](
    steps: Iterable[tuple[Sequence[Value], Sequence[Value]]], image: Value
) -> list[Value]:
    """The values that everything later depends on the image through, unlike those in a branch.

    `steps` are each operation's inputs and outputs, in an order in which they can run.
    """
    born, last_used = {image: -1}, {}
    for number, (inputs, outputs) in enumerate(steps):
        if used := [value for value in inputs if value in born]:
            last_used.update(dict.fromkeys(used, number))
            born.update(dict.fromkeys(outputs, number))
    found, needed_until = [], last_used.get(image, 0)
    for value, number in born.items():
        if number >= needed_until:
            found.append(value)
        needed_until = max(needed_until, last_used.get(value, number))
    return found


def choose_layers(grids: Mapping[str, Grid], size: Size) -> list[str]:
    """From the trunk's grids in order: the ends of the first stages, or else some by depth."""
    names = [n for n, grid in grids.items() if grid.height * LEAST_STRIDE <= size[0]] or [*grids]
    ends = list({grids[name].height: name for name in names}.values())
    if len(ends) >= len(DEPTHS) or not names:
        return ends[: len(DEPTHS)]
    return list(dict.fromkeys(names[round(depth * (len(names) - 1))] for depth in DEPTHS))
