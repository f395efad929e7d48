"""Thresholds for "nobody here": the distance beyond which a search names no identity."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.labels import Labels

#: Thresholds are tabulated for galleries of these many identities.
SIZES = [2.0**power for power in range(25)]
#: A rate is supported if about this many held-out searches were false accepts at its threshold.
LEAST_EVENTS = 3


class Strangers(NamedTuple):
    """Distances from held-out rows to each other (S, S) and to training rows (S, T).

    Pairs that do not count, such as those of one person, are infinite.
    """

    ids: Tensor
    to_held_out: Tensor
    training_ids: Tensor
    to_training: Tensor


class Threshold(NamedTuple):
    """Accept distances up to `value`. If not `supported`, the rate asked for may be missed."""

    value: float
    supported: bool


@dataclass(frozen=True)
class Calibration:
    """Thresholds at which a stranger's search is accepted at `rate`, for any size of gallery.

    Strangers lie at other distances from images that the metric was trained on than from new ones,
    so there is a table for each kind of gallery: `new` and `trained`.
    """

    rate: float
    tables: dict[str, list[float]]
    #: The most identities for which the held-out data supports the rate.
    reach: dict[str, float]
    images_per_identity: dict[str, float]
    #: r images of an identity attract as many strangers as r ** exponent single images.
    exponent: float
    #: With just two training cameras, the calibration for searches from one to the other.
    cross_camera: "Calibration | None" = None

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Calibration":
        inner = fields["cross_camera"]
        return cls(**{**fields, "cross_camera": inner and cls.from_dict(inner)})

    def threshold(
        self, identities: float, images: int, trained_images: int = 0, cross_camera: bool = False
    ) -> Threshold:
        """For a gallery of so many identities and images, of which so many were trained on."""
        if cross_camera and self.cross_camera is not None:
            return self.cross_camera.threshold(identities, images, trained_images)
        kinds = ["new"] * (trained_images < images) + ["trained"] * (trained_images > 0)
        found = []
        for kind in kinds:
            density = images / identities / self.images_per_identity[kind]
            size = identities * density**self.exponent
            value = np.interp(math.log2(size), np.log2(SIZES), self.tables[kind])
            found.append(Threshold(float(value), size <= self.reach[kind]))
        return Threshold(min(t.value for t in found), all(t.supported for t in found))


def check_rate(rate: float) -> None:
    if not 0 < rate < 1:
        raise ValueError(f"expected a false-accept rate between 0 and 1, such as 0.1, got {rate}")


def calibrate(folds: Iterable[Strangers], rate: float) -> Calibration:
    nearest: dict[str, list[Tensor]] = {"new": [], "trained": []}
    density: dict[str, list[float]] = {"new": [], "trained": []}
    weights, ratios = [], []
    for fold in folds:
        sides = {
            "new": (fold.to_held_out, fold.ids),
            "trained": (fold.to_training, fold.training_ids),
        }
        for kind, (distances, ids) in sides.items():
            rows = nearest_per_identity(distances, ids).sort(1).values.cpu().double().contiguous()
            nearest[kind].append(rows)
            density[kind].append(
                int(distances.isfinite().sum()) / max(int(rows.isfinite().sum()), 1)
            )
        weights.append(1 / (fold.ids[:, None] == fold.ids).sum(1).cpu().double())
        limit = rows[:, 0].quantile(0.3).item()
        ratios.append([int((rows <= limit).sum()), int((fold.to_training <= limit).sum())])
    growth = _growth(nearest["trained"], rate)
    curves = {
        kind: _table(rows, torch.cat(weights), rate, growth) for kind, rows in nearest.items()
    }
    images = {kind: float(np.mean(values)) for kind, values in density.items()}
    identity_hits, image_hits = np.sum(ratios, 0)
    exponent = 0.8
    if images["trained"] > 1.5:
        exponent = 1 + math.log(identity_hits / image_hits) / math.log(images["trained"])
    return Calibration(
        rate,
        {kind: curve[0] for kind, curve in curves.items()},
        {kind: curve[1] for kind, curve in curves.items()},
        images,
        min(max(exponent, 0.0), 1.0),
    )


def nearest_per_identity(distances: Tensor, ids: Tensor) -> Tensor:
    """Distances (Q, G) -> the least per gallery identity, (Q, identities)."""
    names, index = ids.unique(return_inverse=True)
    result = distances.new_full((len(distances), len(names)), torch.inf)
    return result.scatter_reduce_(1, index.expand_as(distances), distances, "amin")


def _growth(folds: Sequence[Tensor], rate: float) -> float:
    """The power of the gallery's size that false accepts grow with, seen on the largest galleries.

    It is below 1 because a stranger who resembles one person tends to resemble several.
    """
    limit = torch.cat([rows[:, 0] for rows in folds]).quantile(rate)
    hits = torch.cat([(rows <= limit).sum(1) for rows in folds]).double()
    whole, fifth = (-math.log(max(float((kept**hits).mean()), 1e-12)) for kept in (0.0, 0.8))
    return min(max(math.log(whole / fifth, 5), 0.7), 1.0)


def _table(
    folds: Sequence[Tensor], weights: Tensor, rate: float, growth: float
) -> tuple[list[float], float]:
    """Thresholds for `SIZES`, and the largest supported size, from sorted distances to identities.

    A stranger within reach of k of m identities escapes a gallery of n of them with probability
    C(m − k, n) / C(m, n). Past m, the hazard grows as a power of n.
    """
    pooled = np.sort(torch.cat([rows[rows.isfinite()] for rows in folds]).numpy())
    grid = pooled[np.unique(np.geomspace(1, len(pooled), 160).astype(int)) - 1]
    limits = torch.from_numpy(grid)
    within = torch.cat(
        [torch.searchsorted(r, limits.expand(len(r), -1).contiguous(), right=True) for r in folds]
    )
    m = torch.cat([rows.isfinite().sum(1, keepdim=True) for rows in folds]).double()
    free, most, wanted = m - within, max(float(m.median()), 1.0), -math.log1p(-rate)

    @cache
    def hazard(size: float) -> np.ndarray:
        """−log of the chance to escape, at each threshold of the grid."""
        n = m.clamp_max(size)
        logs = (
            (free + 1).lgamma() - (free - n + 1).lgamma() - (m + 1).lgamma() + (m - n + 1).lgamma()
        )
        escape = weights @ torch.where(free >= n, logs.exp(), 0) / weights.sum()
        return -escape.clamp_min(1e-12).log().numpy()

    # Past the closest strangers that were seen, the tail is continued as a Gaussian's.
    anchor = min(LEAST_EVENTS, len(grid)) - 1
    deviation = max(float(np.median(pooled) - np.quantile(pooled, 0.16)), 1e-3 * abs(grid[0]))
    table = []
    for size in SIZES:
        n = min(size, most)
        # Far past the data the power tends to 1, independent searches, which is the safe side.
        power = min(1.0, growth + max(0.0, math.log10(size / n) - 1) / 10)
        curve, target = hazard(n), wanted * (n / size) ** power
        value = float(np.interp(target, curve, grid))
        if target < curve[anchor]:
            z = [NormalDist().inv_cdf(-math.expm1(-h / n)) for h in (target, curve[anchor])]
            value = float(grid[anchor]) + deviation * (z[0] - z[1])
        table.append(value)
    # Searches by one identity are far from independent: count each identity as at most three.
    searches = min(len(weights), 3 * float(weights.sum()))
    reach = most * wanted * searches / LEAST_EVENTS
    return table, reach if rate * searches >= LEAST_EVENTS else 0.0


def pair_threshold(
    genuine: Labels, impostor: Labels, false_accept_rate: float
) -> tuple[float, float]:
    """For one comparison, not a search: a threshold, and the share of genuine pairs accepted.

    It is the largest genuine distance that accepts no more than that share of the impostor pairs.
    """
    same, different = (
        np.sort(np.asarray(x.detach().cpu().double() if isinstance(x, Tensor) else x, float), None)
        for x in (genuine, impostor)
    )
    if not same.size or not different.size or np.isnan(same).any() or np.isnan(different).any():
        raise ValueError("expected genuine and impostor distances, without NaN")
    if false_accept_rate != 0:
        check_rate(false_accept_rate)
    barrier = different[int(false_accept_rate * len(different))]
    accepted = same[same < barrier]
    value = accepted.max() if accepted.size else np.nextafter(barrier, -np.inf)
    return float(value), accepted.size / same.size
