"""GOG, the Gaussian of Gaussians descriptor (Matsukawa, Okabe, Suzuki and Sato, CVPR 2016)."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.pixels import DEFAULT_SIZE
from .base import Descriptor, strip_parts
from .color import chromaticity, hsv, lab, mix, white
from .gaussians import add_ridge, log_gaussian, upper_triangle

STRIPS, CUTS = 7, (2, 4)
RIDGE = 0.001


class GOG(Descriptor):
    """Gaussians of pixel features in 5 x 5 patches, then Gaussians of those in seven strips.

    The order is colour space (RGB, Lab, HSV, nRG), strip, entry. D = 27,622 at any size.
    """

    name = "gog"
    thread_safe = True
    cpu_batch, gpu_batch = 2, 128

    def __init__(self, size: Sequence[int] = DEFAULT_SIZE) -> None:
        super().__init__(size)
        self.parts = strip_parts(self.name, [1081, 1081, 1081, 703], STRIPS, CUTS)

    def describe(self, pixels: Tensor, out: Tensor) -> None:
        rgb = pixels.float()
        row = torch.arange(1, self.size[0] + 1, device=rgb.device)[:, None] / self.size[0]
        shared = torch.cat([row.expand_as(rgb[:, :1]), oriented_gradients(rgb)], 1)
        columns = (self.size[1] + 1) // 2
        offset = torch.arange(1, columns + 1, device=rgb.device) - columns / 2
        weights = torch.exp(-0.5 * (offset / (columns / 4)) ** 2)
        for (start, stop), color in zip(self.parts[0].blocks, color_spaces(rgb), strict=True):
            patches = _patch_gaussians(torch.cat([shared, color], 1))
            mean, covariance = strip_moments(patches, weights)
            logs = log_gaussian(mean.double(), add_ridge(covariance.double(), RIDGE, 1e-6), 24)
            out[:, start:stop] = upper_triangle(logs).flatten(1)


def color_spaces(rgb: Tensor) -> list[Tensor]:
    return [rgb / 255, lab(rgb), hsv(rgb), chromaticity(rgb)]


def oriented_gradients(rgb: Tensor, padding: str = "constant") -> Tensor:
    """Gradient magnitude, split between the nearest two of down, left, up, right: (B, 4, H, W)."""
    luma = mix(rgb, 65.481, 128.553, 24.966).div_(white(rgb)).round_().div_(235)
    padded = F.pad(luma, (1, 1, 1, 1), mode=padding)
    across = padded[:, 1:-1, 2:] - padded[:, 1:-1, :-2]
    up = padded[:, :-2, 1:-1] - padded[:, 2:, 1:-1]
    magnitude = (across * across).addcmul_(up, up).sqrt_()
    sideways = across.abs().div_(up.abs().add_(1e-20)).atan_().mul_(2 / math.pi).mul_(magnitude)
    upright = magnitude.sub_(sideways).mul_(up.sign_())
    sideways *= across.sign_()
    return torch.stack([-upright, -sideways, upright, sideways], 1).clamp_min_(0)


def strip_moments(patches: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Weighted mean and covariance of patch vectors in seven half-overlapping strips.

    Patches (B, p, rows, columns) and column weights -> (B, 7, p) and (B, 7, p, p).
    """
    center = patches.mean((2, 3), keepdim=True)
    root = weights.sqrt()
    scaled = (patches - center).mul_(root)
    rows = patches.shape[2]
    edges = [round(rows * i / (STRIPS + 1)) for i in range(STRIPS + 2)]
    heights = [b - a for a, b in zip(edges, edges[1:], strict=False)]
    halves = [half.flatten(2) for half in scaled.split(heights, 2)]
    first = torch.stack([half.sum(2) for half in (scaled @ root).split(heights, 2)], 1)
    second = torch.stack([half @ half.mT for half in halves], 1)
    tall = [a + b for a, b in zip(heights, heights[1:], strict=False)]
    total = weights.sum() * weights.new_tensor(tall)[:, None]
    mean = (first[:, :-1] + first[:, 1:]) / total
    covariance = (second[:, :-1] + second[:, 1:]).div_(total[..., None])
    covariance.addcmul_(mean[..., :, None], mean[..., None, :], value=-1)
    return mean + center[:, None, :, 0, 0], covariance


def _patch_gaussians(features: Tensor) -> Tensor:
    """Pixel features (B, d, H, W) -> embedded patch Gaussians (B, (d+1)(d+2)/2, H/2, W/2)."""

    def windows(x: Tensor) -> Tensor:
        tiles = F.pad(x, (2, 2, 2, 2)).unfold(2, 5, 2).unfold(3, 5, 2)
        return tiles.permute(0, 2, 3, 1, 4, 5).flatten(4)

    values, inside = windows(features), windows(torch.ones_like(features[:1, :1]))
    count = inside.sum(-1, keepdim=True)
    mean = values.sum(-1, keepdim=True) / count
    values.sub_(mean).mul_(inside)
    covariance = add_ridge((values @ values.mT).div_(count - 1), RIDGE, 0.01)
    logs = log_gaussian(mean[..., 0].double(), covariance.double(), 24)
    return upper_triangle(logs.float()).permute(0, 3, 1, 2).contiguous()
