"""Groups of feature columns: how a descriptor tells the metric about its structure."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Span = tuple[int, int]
#: The ending of the name of a part that holds a network's own output.
OWN_OUTPUT = " output"


@dataclass(frozen=True)
class Part:
    """Columns that get a metric of their own. Parts may overlap.

    Each block is a span of columns `(start, stop)`. If there are several, each is centred and
    scaled to unit length on its own, so that all have the same say.
    """

    name: str
    blocks: tuple[Span, ...]

    @property
    def width(self) -> int:
        return sum(stop - start for start, stop in self.blocks)

    def shifted(self, offset: int) -> Part:
        return Part(self.name, tuple((a + offset, b + offset) for a, b in self.blocks))


def consecutive(widths: Iterable[int]) -> tuple[Span, ...]:
    """Spans of the given widths, side by side from column 0."""
    edges = np.cumsum([0, *widths]).tolist()
    return tuple(zip(edges[:-1], edges[1:], strict=True))


def whole(width: int) -> tuple[Part, ...]:
    """All the columns as one part."""
    return (Part("all", ((0, width),)),)


def plain_blocks(parts: Sequence[Part] | None, width: int) -> tuple[Span, ...]:
    """What is compared without a fit: the networks' own outputs if there are any, else all."""
    own = [part for part in parts or () if part.name.endswith(OWN_OUTPUT)]
    return outer_blocks(own or whole(width))


def as_parts(parts: Iterable[Any]) -> tuple[Part, ...]:
    """Accept, for each part, a `Part`, a `slice`, a `range` or a `(start, stop)` pair."""
    result = tuple(_as_part(part, f"part {i}") for i, part in enumerate(parts))
    if not result:
        raise ValueError("parts is empty: leave it out to treat all columns as one part")
    return result


def _as_part(part: Any, name: str) -> Part:
    if isinstance(part, slice | range) and part.step in (None, 1) and part.stop is not None:
        part = (part.start or 0, part.stop)
    if isinstance(part, Sequence | np.ndarray) and np.shape(part) == (2,):
        part = Part(name, ((int(part[0]), int(part[1])),))
    if not isinstance(part, Part) or not part.blocks or any(not 0 <= a < b for a, b in part.blocks):
        raise ValueError(f"expected {name} to be columns (start, stop), start < stop, got {part!r}")
    return part


def outer_blocks(parts: Sequence[Part]) -> tuple[Span, ...]:
    """The declared blocks, widest first, without those that overlap one already taken."""
    taken: list[Span] = []
    for a, b in sorted({s for part in parts for s in part.blocks}, key=lambda s: (s[0] - s[1], s)):
        if all(b <= start or a >= stop for start, stop in taken):
            taken.append((a, b))
    return tuple(sorted(taken))
