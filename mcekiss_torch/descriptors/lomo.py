"""LOMO, the local maximal occurrence descriptor (Liao, Hu, Zhu and Li, CVPR 2015)."""

from collections.abc import Sequence
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.parts import Part, consecutive
from ..core.pixels import DEFAULT_SIZE
from .base import Descriptor
from .color import gray, hsv, mix, white
from .histograms import cell_counts

COLOR_BINS, TEXTURE_BINS = 512, 81
RADII = (3, 5)
CELL = 5
CLIP = 2.0


class LOMO(Descriptor):
    """Joint HSV and SILTP histograms of 10 x 10 windows, with the maximum along each row.

    Three blocks of unit length: colour, and texture at radii 3 and 5. Within a block the order is
    pyramid level, row, bin. At 128 x 48, D = 26,960.
    """

    name = "lomo"
    thread_safe = True

    def __init__(self, size: Sequence[int] = DEFAULT_SIZE) -> None:
        super().__init__(size)
        self._levels = sum(min(self.size) >> level > 2 * CELL for level in range(3))
        rows = sum((self.size[0] >> level) // CELL - 1 for level in range(self._levels))
        widths = [rows * COLOR_BINS, rows * TEXTURE_BINS, rows * TEXTURE_BINS]
        self._blocks = consecutive(widths)
        self.parts = (Part("lomo colour", self._blocks[:1]), Part("lomo texture", self._blocks[1:]))

    def describe(self, pixels: Tensor, out: Tensor) -> None:
        rgb = pixels.float()
        color = hsv(retinex(rgb), 8).floor_().clamp_max_(7)
        # The patterns' ties (v = 0.7 g) fall by float64's rounding in the published descriptor.
        levels = gray(rgb)[:, None].double().div_(white(rgb))
        maxima = []
        for level in range(self._levels):
            if level:
                color, levels = _halve(color).floor_(), _halve(levels)
            near, far = siltp(levels[:, 0])
            codes = [mix(color, 1, 8, 64), near + COLOR_BINS, far + (COLOR_BINS + TEXTURE_BINS)]
            cells = cell_counts(torch.stack(codes, 1), (CELL, CELL), COLOR_BINS + 2 * TEXTURE_BINS)
            tall = cells[:, :-1] + cells[:, 1:]
            best = tall[:, :, 0] + tall[:, :, 1]
            for column in range(1, tall.shape[2] - 1):
                torch.maximum(best, tall[:, :, column] + tall[:, :, column + 1], out=best)
            maxima.append(best)
        counts = torch.cat(maxima, 1).split([COLOR_BINS, TEXTURE_BINS, TEXTURE_BINS], 2)
        for (start, stop), block in zip(self._blocks, counts, strict=True):
            logs = block.float().add_(1).log_().flatten(1)
            torch.div(logs, logs.norm(dim=1, keepdim=True), out=out[:, start:stop])


def retinex(rgb: Tensor) -> Tensor:
    """Centre/surround Retinex at σ = 5 and 20, stretched to [0, 255]: (B, 3, H, W).

    The stretch is joint over the channels and clips at two standard deviations.
    """
    lifted = rgb + 1
    height, width = rgb.shape[2:]
    near, far = (
        _blur(height, sigma, rgb.device) @ (lifted @ _blur(width, sigma, rgb.device).T)
        for sigma in (5.0, 20.0)
    )
    ratio = lifted.square_().div_(near.mul_(far)).log_()
    ratio -= ratio.mean((1, 2, 3), keepdim=True)
    spread = ratio.flatten(1).norm(dim=1) / ratio[0].numel() ** 0.5
    # The floor keeps a flat image flat, where the stretch would blow up rounding noise.
    gain = 127.5 / (CLIP * spread.clamp_min(0.01))
    return ratio.mul_(gain[:, None, None, None]).add_(127.3).clamp_(0, 255).round_()


def siltp(levels: Tensor) -> list[Tensor]:
    """Scale-invariant ternary patterns (τ = 0.3) of grey levels (B, H, W), per radius."""
    height, width = levels.shape[1:]
    margin = max(RADII)
    padded = F.pad(levels, (margin,) * 4, mode="replicate")
    low, high = levels * (1 - 0.3), levels * (1 + 0.3)
    flag = torch.empty_like(levels)
    result = []
    for radius in RADII:
        code = torch.zeros_like(levels)
        for digit, (down, right) in enumerate([(0, 1), (-1, 0), (0, -1), (1, 0)]):
            y, x = margin + down * radius, margin + right * radius
            neighbor = padded[:, y : y + height, x : x + width]
            code.add_(torch.lt(neighbor, low, out=flag), alpha=3**digit)
            code.add_(torch.gt(neighbor, high, out=flag), alpha=2 * 3**digit)
        result.append(code.float())
    return result


def _halve(x: Tensor) -> Tensor:
    """Means of 2 x 2 pixels, added in the published order, on which ties depend."""
    height, width = x.shape[2] // 2 * 2, x.shape[3] // 2 * 2
    top, bottom = x[:, :, 0:height:2, :width], x[:, :, 1:height:2, :width]
    left = top[..., ::2] + bottom[..., ::2]
    return left.add_(top[..., 1::2]).add_(bottom[..., 1::2]).mul_(0.25)


@cache
def _blur(length: int, sigma: float, device: torch.device) -> Tensor:
    """A Gaussian blur as a matrix, renormalised where the kernel leaves the image."""
    position = torch.arange(length, dtype=torch.float32, device=device)
    exponent = ((position[:, None] - position) / sigma).square() / 2
    weights = torch.exp(-exponent) * (exponent < 20)
    return weights / weights.sum(1, keepdim=True)
