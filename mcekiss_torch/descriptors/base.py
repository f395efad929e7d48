"""What every descriptor shares: input checks, batching and the declaration of parts."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..core.parts import Part, consecutive
from ..core.pixels import DEFAULT_SIZE, Size, Views, draft_side, to_views
from ..core.precision import full_precision
from ..core.threads import each


class Descriptor(nn.Module):
    """Images (B, 3, H, W), RGB, uint8 or float in [0, 1] -> float32 features (B, D).

    Images are resized to `size`, and the work is done on their device. A subclass sets `name` and
    `parts` and implements `describe`.
    """

    name: str
    parts: tuple[Part, ...]
    #: Images of 128 x 48 to describe at once: few on a CPU, so that the work stays in its cache.
    cpu_batch, gpu_batch = 32, 1024
    #: The shortest and the longest side of its size.
    sides = (32, 512)
    #: Whether `describe` may run in several threads at once.
    thread_safe = False
    #: Whether large JPEG files are decoded at a fraction of their size. Not in a version-1 model.
    drafts = True

    def __init__(self, size: Sequence[int] = DEFAULT_SIZE) -> None:
        super().__init__()
        self.size = checked_size(size, self.sides)

    @property
    def sizes(self) -> list[Size]:
        """Every size at which it sees an image. The first is `size`."""
        return list(dict.fromkeys([self.size, *(leaf.size for leaf in self.leaves())]))

    @property
    def least_side(self) -> int | None:
        """For decoding large JPEG files at a fraction of their size."""
        return draft_side(self.sizes) if self.drafts else None

    @property
    def width(self) -> int:
        """D, the number of features."""
        return max(stop for part in self.parts for _, stop in part.blocks)

    def describe(self, pixels: Tensor, out: Tensor) -> None:
        """Write the features of uint8 pixels (B, 3, *size) into out (B, D)."""
        raise NotImplementedError

    def leaves(self) -> list[Descriptor]:
        """The descriptors that do the work."""
        return [self]

    @torch.no_grad()
    def forward(self, images: Tensor | Views) -> Tensor:
        views = images if isinstance(images, dict) else to_views(images, self.sizes)
        pixels = views[self.size]
        features = pixels.new_empty((len(pixels), self.width), dtype=torch.float32)
        with full_precision(pixels.device):
            self.fill(views, features)
        return features

    def batch_size(self, device: torch.device) -> int:
        batch = self.cpu_batch if device.type == "cpu" else self.gpu_batch
        return max(1, batch * 128 * 48 // (self.size[0] * self.size[1]))

    def fill(self, views: Views, out: Tensor) -> None:
        """`describe`, a suitable number of images at a time."""
        pixels = views[self.size]
        step = self.batch_size(pixels.device)

        def describe(start: int) -> None:
            self.describe(pixels[start : start + step].contiguous(), out[start : start + step])

        safe = all(leaf.thread_safe for leaf in self.leaves())
        each(describe, range(0, len(pixels), step), pixels.device, threaded=safe)

    def extra_repr(self) -> str:
        return f"{self.name}, size={self.size}, width={self.width}, parts={len(self.parts)}"


def checked_size(size: Sequence[int], sides: tuple[int, int]) -> Size:
    if len(size) != 2 or not all(sides[0] <= side <= sides[1] for side in size):
        raise ValueError(
            f"expected a size (height, width) with sides from {sides[0]} to {sides[1]}, "
            f"got {tuple(size)}"
        )
    return int(size[0]), int(size[1])


def strip_parts(
    name: str, widths: Sequence[int], strips: int, cuts: tuple[int, int]
) -> tuple[Part, ...]:
    """The whole, then the upper, middle and lower strips, of blocks that each run top to bottom.

    `widths` holds each block's columns per strip, and `cuts` the first middle and lower strips.
    """
    starts = [start for start, _ in consecutive([strips * width for width in widths])]
    groups = {"": (0, strips), " upper": (0, cuts[0]), " middle": cuts, " lower": (cuts[1], strips)}
    return tuple(
        Part(
            name + suffix,
            tuple((s + a * w, s + b * w) for s, w in zip(starts, widths, strict=True)),
        )
        for suffix, (a, b) in groups.items()
    )


class Concatenated(Descriptor):
    """Several descriptors side by side, each with its own parts and size.

    `size` is that of the first hand-crafted one, which a model file needs to make them again.
    """

    def __init__(self, members: Sequence[Descriptor]) -> None:
        super().__init__()
        self._leaves = [leaf for member in members for leaf in member.leaves()]
        self.size = next(
            (leaf for leaf in self._leaves if leaf.sides == self.sides), members[0]
        ).size
        self.members = nn.ModuleList(members)
        self.name = ",".join(member.name for member in members)
        self._widths = [member.width for member in members]
        self.parts = tuple(
            part.shifted(sum(self._widths[:i]))
            for i, member in enumerate(members)
            for part in member.parts
        )

    def leaves(self) -> list[Descriptor]:
        return self._leaves

    def fill(self, views: Views, out: Tensor) -> None:
        for member, columns in zip(self.members, out.split(self._widths, 1), strict=True):
            assert isinstance(member, Descriptor)
            member.fill(views, columns)


class Symmetric(Descriptor):
    """A descriptor averaged over the image and its mirror image."""

    def __init__(self, base: Descriptor) -> None:
        super().__init__()
        self.base, self.size = base, base.size
        self.name, self.parts = f"{base.name}-sym", base.parts

    def batch_size(self, device: torch.device) -> int:
        return self.base.batch_size(device)

    def leaves(self) -> list[Descriptor]:
        return self.base.leaves()

    def describe(self, pixels: Tensor, out: Tensor) -> None:
        mirrored = torch.empty_like(out)
        self.base.describe(pixels, out)
        self.base.describe(pixels.flip(3), mirrored)
        out.lerp_(mirrored, 0.5)
