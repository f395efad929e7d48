"""A faster, mirror-invariant relative of GOG."""

from collections.abc import Sequence
from functools import cache
from itertools import combinations

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.pixels import DEFAULT_SIZE
from .base import Descriptor, strip_parts
from .color import hsv, log_opponent, mix
from .gaussians import add_ridge, log_gaussian
from .gog import CUTS, STRIPS, oriented_gradients, strip_moments

SPACES, SHARED = 3, 6  # colour spaces; channels common to all: four gradients, row and column
ENTRIES = 27  # in a patch's vector from the common channels, and as many with a colour space
PATCH = 6
# Centring the patch vector keeps the strip's mean from swamping its covariance in the embedding.
TYPICAL_LOG_DEVIATION, TYPICAL_COLOR = -3.5, 0.45
MEAN_WEIGHT = 12.0


class FastGOG(Descriptor):
    """GOG's strips of patch Gaussians, with three changes.

    A patch (6 x 6, at step 2) is [log deviations, correlations, means], from box filters, in place
    of a matrix logarithm. The pixel vector also holds the distance from the middle column, and its
    colours are RGB, HSV and log-opponent. The grid is symmetric, so mirroring an image only
    permutes entries, and each such pair is averaged. D = 23,646 at any size.
    """

    name = "gog-fast"
    thread_safe = True
    cpu_batch, gpu_batch = 6, 256

    def __init__(self, size: Sequence[int] = DEFAULT_SIZE) -> None:
        super().__init__(size)
        width = len(_mirror_pairs(torch.device("cpu"))[0])
        self.parts = strip_parts(self.name, [width] * SPACES, STRIPS, CUTS)

    def describe(self, pixels: Tensor, out: Tensor) -> None:
        patches = self._patches(pixels.float())
        weights = torch.exp(-0.5 * (_centers(patches.shape[3], pixels.device) / 0.25) ** 2)
        mean, covariance = _by_space(*strip_moments(patches, weights))
        logs = log_gaussian(0.7 * mean, add_ridge(covariance, 0.002, 1e-3), 16).flatten(3)
        entry, mirrored, scale = _mirror_pairs(pixels.device)
        folded = logs.index_select(3, entry).add_(logs.index_select(3, mirrored)).mul_(scale)
        out.unflatten(1, (SPACES, STRIPS, -1)).copy_(folded.transpose(1, 2))

    def _patches(self, rgb: Tensor) -> Tensor:
        """The entries that all spaces share, then each space's own: (B, 4 · 27, H/2, W/2)."""
        height, width = self.size
        shares = _box(height, rgb.device).amax(1, keepdim=True)
        across = _box(width, rgb.device).T

        def pool(a: Tensor, b: Tensor) -> Tensor:
            """Means of a · b over `_box`'s windows. Whole rows add faster than they multiply."""
            pairs = a[..., ::2, :] * b[..., ::2, :]
            # At an odd height, a window ends with only the first row of a pair.
            firsts = pairs @ across if height % 2 else None
            pairs[..., : height // 2, :].addcmul_(a[..., 1::2, :], b[..., 1::2, :])
            rows = pairs @ across
            sums = rows.clone()
            sums[..., 1:, :].add_(rows[..., :-1, :])
            sums[..., :-1, :].add_((rows if firsts is None else firsts)[..., 1:, :])
            return sums.mul_(shares)

        def moments(x: Tensor, trace: Tensor | float) -> tuple[Tensor, ...]:
            """Of channels (..., C, H, W): means, 1 / deviations, total variance, patch entries."""
            mean = pool(x, x.new_ones((height, 1)))
            channels = range(x.shape[-3])
            rows = [
                pool(x[..., c : c + 1, :, :], x[..., c:, :, :]).addcmul_(
                    mean[..., c : c + 1, :, :], mean[..., c:, :, :], value=-1
                )
                for c in channels
            ]
            variance = torch.stack([row[..., 0, :, :] for row in rows], -3).clamp_min_(0)
            total = variance.sum(-3, keepdim=True) + trace
            variance.add_(total.clamp_min(0.01), alpha=0.001)
            scale = variance.rsqrt()
            correlations = [
                row[..., 1:, :, :].mul_(scale[..., c + 1 :, :, :]).mul_(scale[..., c : c + 1, :, :])
                for c, row in enumerate(rows[:-1])
            ]
            spread = variance.log_().mul_(0.5).sub_(TYPICAL_LOG_DEVIATION)
            return mean, scale, total, spread, *correlations, mean * MEAN_WEIGHT

        # Gradients relative to the local brightness depend less on the lighting.
        brightness = F.avg_pool2d(mix(rgb, 1 / 765, 1 / 765, 1 / 765), 3, 1, 1).add_(0.1)
        shared = rgb.new_empty((len(rgb), 1, SHARED, height, width))
        shared[:, 0, :4] = oriented_gradients(rgb, "replicate").mul_(0.55 / brightness[:, None])
        shared[:, 0, 4] = _centers(height, rgb.device)[:, None] + 0.5 - TYPICAL_COLOR
        shared[:, 0, 5] = _centers(width, rgb.device).abs() - TYPICAL_COLOR
        color = torch.stack([rgb / 255, hsv(rgb), log_opponent(rgb)], 1).sub_(TYPICAL_COLOR)

        shared_mean, shared_scale, trace, *shared_entries = moments(shared, 0.0)
        mean, scale, _, *entries = moments(color, trace)
        for c in range(3):
            cross = pool(color[:, :, c, None], shared)
            cross.addcmul_(mean[:, :, c, None], shared_mean, value=-1)
            entries.append(cross.mul_(shared_scale).mul_(scale[:, :, c, None]))
        columns = [*shared_entries, *(x[:, i, None] for i in range(SPACES) for x in entries)]
        return torch.cat(columns, 2)[:, 0]


def _by_space(mean: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
    """From the moments of all of `_patches`' channels, each space's: (B, 7, 3, 54) and its Σ."""
    spaces = [slice(i * ENTRIES, (i + 1) * ENTRIES) for i in range(1, 1 + SPACES)]

    def with_shared(x: Tensor, own: slice) -> Tensor:
        return torch.cat([x[..., :ENTRIES], x[..., own]], -1)

    means = [with_shared(mean, own) for own in spaces]
    covariances = [with_shared(with_shared(covariance, own).mT, own) for own in spaces]
    return torch.stack(means, 2), torch.stack(covariances, 2)


def _centers(length: int, device: torch.device) -> Tensor:
    """Positions from -0.5 to 0.5."""
    return (torch.arange(length, device=device) + 0.5) / length - 0.5


@cache
def _box(length: int, device: torch.device) -> Tensor:
    """Means over patches, cut off at the border, as a matrix (length / 2, length)."""
    count = (length + 1) // 2
    centers = (torch.arange(count, device=device) - (count - 1) / 2) * 2 + (length - 1) / 2
    inside = ((torch.arange(length, device=device) - centers[:, None]).abs() < PATCH / 2).float()
    return inside / inside.sum(1, keepdim=True)


@cache
def _mirror_pairs(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """For each distinct entry of a strip's matrix: its index, its mirror image's, and a scale.

    The scale makes the vector as long as the matrix averaged with its mirror image.
    """

    def names(swap: Sequence[int]) -> list[tuple[object, ...]]:
        """What each entry of the patch vector holds, in `_patches`'s order."""
        return [
            *[("spread", c) for c in swap],
            *[("pair", *sorted(pair)) for pair in combinations(swap, 2)],
            *[("mean", c) for c in swap],
            *[("color", i) for i in range(9)],
            *[("cross", c, s) for c in range(3) for s in swap],
            ("one",),
        ]

    plain = names(range(SHARED))
    mirror = [plain.index(name) for name in names([0, 3, 2, 1, 4, 5])]
    p = len(plain)
    rows = []
    for i in range(p):
        for j in range(i, p):
            a, b = mirror[i], mirror[j]
            orbit = {(i, j), (j, i), (a, b), (b, a)}
            if (i, j) == min(orbit):
                rows.append((i * p + j, a * p + b, len(orbit) ** 0.5 / 2))
    entry, mirrored, scale = (torch.tensor(v, device=device) for v in zip(*rows, strict=True))
    return entry, mirrored, scale
