"""Colour spaces. Every function takes float RGB (B, 3, H, W) in [0, 255]."""

import torch
from torch import Tensor


def mix(rgb: Tensor, red: float, green: float, blue: float) -> Tensor:
    """A weighted sum of the channels: (B, H, W)."""
    return (rgb[:, 0] * red).add_(rgb[:, 1], alpha=green).add_(rgb[:, 2], alpha=blue)


def gray(rgb: Tensor) -> Tensor:
    """Whole grey levels (B, H, W), with MATLAB's weights: about 0.2989, 0.5870 and 0.1140.

    As multiples of 1/65,536 they keep the sum exact in float32, so all devices round alike.
    """
    return mix(rgb, 19591 / 65536, 38473 / 65536, 7472 / 65536).add_(0.5).floor_()


def at_least(a: Tensor, b: Tensor | float) -> Tensor:
    """a >= b as 0 or 1 in a's dtype, which the CPU vectorises and a boolean result it does not."""
    return torch.ge(a, b, out=torch.empty_like(a, memory_format=torch.contiguous_format))


def white(like: Tensor) -> Tensor:
    """255 as a tensor. CUDA divides by a Python number through its inverse, which rounds twice."""
    return like.new_full((1,), 255)


def hsv(rgb: Tensor, scale: float = 1.0) -> Tensor:
    """Hue, saturation and value in [0, scale]: (B, 3, H, W).

    Each is one division of whole numbers, so a value on the edge of a histogram bin is exact.
    """
    r, g, b = rgb.unbind(1)
    upper, lower = torch.maximum(g, b), torch.minimum(g, b)
    high = torch.maximum(upper, r)
    chroma = high - torch.minimum(lower, r)
    # The distance from red round the colour hexagon, whose side is the chroma, by the short way.
    turn = (high - r).add_(upper.sub_(lower)).add_(lower.sub_(r).clamp_min_(0), alpha=2)
    circle = chroma * 6
    turn.lerp_(circle - turn, 1 - at_least(g, b))
    out = torch.empty_like(rgb)
    torch.div(turn.mul_(scale), circle.clamp_min_(1e-6), out=out[:, 0])
    torch.div(high * scale, white(rgb), out=out[:, 2])
    torch.div(chroma.mul_(scale), high.clamp_min_(1e-6), out=out[:, 1])
    return out


def lab(rgb: Tensor) -> Tensor:
    """CIE Lab (sRGB, D65) as (L / 100, (a + 50) / 100, (b + 50) / 100): (B, 3, H, W)."""
    unit = rgb / 255
    curve = ((unit + 0.055) / 1.055).log_().mul_(2.4).exp_()
    linear = (unit / 12.92).lerp_(curve, at_least(unit, 0.04045))
    xyz = torch.stack(
        [
            mix(linear, 0.412453 / 0.95047, 0.357580 / 0.95047, 0.180423 / 0.95047),
            mix(linear, 0.212671, 0.715160, 0.072169),
            mix(linear, 0.019334 / 1.08883, 0.119193 / 1.08883, 0.950227 / 1.08883),
        ]
    )
    root = xyz.clamp_min(0.008856).log_().div_(3).exp_()
    x, y, z = root.add_((xyz - 0.008856).clamp_max_(0), alpha=7.787)
    return torch.stack([1.16 * y - 0.16, 5 * (x - y) + 0.5, 2 * (y - z) + 0.5], 1)


def chromaticity(rgb: Tensor) -> Tensor:
    """(R, G) / max(R + G + B, 1): (B, 2, H, W)."""
    return rgb[:, :2] / mix(rgb, 1, 1, 1).clamp_min_(1)[:, None]


def log_opponent(rgb: Tensor) -> Tensor:
    """Log brightness and two log colour ratios, roughly in [0, 1]: (B, 3, H, W).

    A change in the light's strength or colour is close to a constant shift here.
    """
    logs = (rgb + 20).log_()
    brightness = mix(logs, 1 / 12, 1 / 12, 1 / 12).sub_(1.125)
    return torch.stack([brightness, mix(logs, 0.6, -0.6, 0), mix(logs, 0.3, 0.3, -0.6)], 1) + 0.45
