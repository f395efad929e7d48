"""The paper's descriptor: LBP, HSV and RGB histograms on overlapping blocks."""

from collections.abc import Sequence
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.pixels import DEFAULT_SIZE
from .base import Descriptor, strip_parts
from .color import at_least, gray, hsv
from .histograms import cell_counts

LBP_BINS = 59


class PaperDescriptor(Descriptor):
    """Blocks of 8 x 8 pixels, at steps of 8 across and 4 down.

    A block gives 107 square-rooted frequencies: 59 of uniform LBP, then 8 each of H, S, V, R, G
    and B. At 128 x 48 there are 31 x 6 blocks, so D = 19,902.
    """

    name = "paper"
    thread_safe = True
    #: Levels per colour channel, and the colour histograms' number and length.
    levels, histograms, length = 8, 6, 8

    def __init__(self, size: Sequence[int] = DEFAULT_SIZE) -> None:
        super().__init__(size)
        self._bins = LBP_BINS + self.histograms * self.length
        rows, row_width = self.size[0] // 4 - 1, self.size[1] // 8 * self._bins
        cuts = round(0.32 * rows), round(0.61 * rows)
        self.parts = strip_parts(self.name, [row_width], rows, cuts)

    def describe(self, pixels: Tensor, out: Tensor) -> None:
        rgb = pixels.float()
        codes = pixels.new_empty((len(rgb), 7, *self.size), dtype=torch.int32)
        codes[:, 0] = uniform_lbp(gray(rgb))
        codes[:, 1:4] = hsv(rgb, self.levels).clamp_max_(self.levels - 1)
        codes[:, 4:] = rgb.mul_(self.levels / 256)
        codes = self._combine(codes)
        codes[:, 1:] += torch.arange(LBP_BINS, self._bins, self.length).to(codes)[:, None, None]
        halves = cell_counts(codes, (4, 8), self._bins)
        out.copy_((halves[:, :-1] + halves[:, 1:]).flatten(1)).mul_(1 / 64).sqrt_()

    def _combine(self, codes: Tensor) -> Tensor:
        """From LBP and the six channels' levels, a code per histogram."""
        return codes


class JointPaperDescriptor(PaperDescriptor):
    """The same with one HSV and one RGB histogram of 6 x 6 x 6 bins, so D = 91,326."""

    name = "paper-joint"
    levels, histograms, length = 6, 2, 6**3

    def _combine(self, codes: Tensor) -> Tensor:
        joint = codes[:, 1::3] + self.levels * (codes[:, 2::3] + self.levels * codes[:, 3::3])
        return torch.cat([codes[:, :1], joint], 1)


def uniform_lbp(levels: Tensor) -> Tensor:
    """Uniform local binary patterns of grey levels (B, H, W): int32 codes from 0 to 58.

    Eight neighbours on a circle of radius 1, interpolated, with zeros outside the image. The codes
    are numbered as scikit-image's "nri_uniform".
    """
    height, width = levels.shape[1:]
    padded = F.pad(levels, (1, 1, 1, 1))

    def rise(down: int, right: int) -> Tensor:
        return padded[:, 1 + down : 1 + down + height, 1 + right : 1 + right + width] - levels

    sides = [rise(0, 1), rise(-1, 0), rise(0, -1), rise(1, 0)]
    pattern = torch.zeros_like(levels)
    for i, corner in enumerate([(-1, 1), (-1, -1), (1, -1), (1, 1)]):
        # Up to a positive factor, the bilinear sample between two sides, less the centre.
        diagonal = (sides[i] + sides[(i + 1) % 4]).add_(rise(*corner), alpha=1 + 2**0.5)
        pattern.add_(at_least(sides[i], 0), alpha=4**i).add_(diagonal.ge_(0), alpha=2 * 4**i)
    return _uniform_codes(levels.device).index_select(0, pattern.int().flatten()).view_as(levels)


@cache
def _uniform_codes(device: torch.device) -> Tensor:
    codes = [LBP_BINS - 1] * 256
    codes[0], codes[255] = 0, LBP_BINS - 2
    for ones in range(1, 8):
        for start in range(8):
            pattern = sum(1 << (start + bit) % 8 for bit in range(ones))
            codes[pattern] = 1 + (ones - 1) * 8 + -start % 8
    return torch.tensor(codes, dtype=torch.int32, device=device)
