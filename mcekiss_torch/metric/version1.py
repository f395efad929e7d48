"""Metrics that release 0.1.0 saved. They keep their tensors, vectors and thresholds.

A saved gallery holds those vectors, and names its model by a hash of those tensors.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.parts import Span
from ..core.precision import inner
from ..core.tensors import unit_rows
from ..evaluation.shortlists import Shortlist
from ..evaluation.verdicts import KNOWN, NEW, Calibration, Judgement
from .reduction import Reduction


class WhiteningReduction(Reduction):
    """A reduction that goes on to whiten, by `mixing` and `rest_scale`, and to scale its rows."""

    BUFFERS = (*Reduction.BUFFERS, "mixing", "rest_scale")
    mixing: Tensor | None
    rest_scale: Tensor | None

    def __init__(
        self, blocks: Sequence[Span], unit_input: bool, unit_output: bool, **options: Any
    ) -> None:
        super().__init__(blocks, **options)
        self.unit_input, self.unit_output = unit_input, unit_output

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"unit_input": self.unit_input, "unit_output": self.unit_output}

    def forward(self, features: Tensor) -> Tensor:
        x = self.normalize(features)
        known = self._components(x)
        y = known if self.mixing is None else inner(known, self.mixing.to(x.dtype))
        if self.rest_scale is not None:
            y = torch.cat([y, self._rest(x, known) * self.rest_scale], 1)
        return unit_rows(y) if self.unit_output else y

    def _scaled(self, block: Tensor) -> Tensor:
        scaled = super()._scaled(block)
        return unit_rows(scaled) if self.unit_input else scaled


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """A metric's extra state, with the entries that version 1 lacks."""
    return {"spectra": [{}] * len(state["reductions"]), **state}


def reduction_kind(settings: dict[str, Any]) -> type[Reduction]:
    return WhiteningReduction if "unit_output" in settings else Reduction


@dataclass(frozen=True)
class Threshold:
    """Names the nearest image's identity up to the distance `value`, and else says "new"."""

    value: float
    supported: bool

    softness = 0.0

    def judge(self, found: Shortlist) -> Judgement:
        return Judgement(torch.where(found.distances[:, 0] <= self.value, KNOWN, NEW), None)

    def caveat(self, identities: int) -> str:
        extrapolated = "Its threshold is extrapolated for this gallery. " * (not self.supported)
        return (
            f'This model is of version 1, whose "new" often misses enrolled people. {extrapolated}'
            "Train it again for safe verdicts and probabilities."
        )


@dataclass(frozen=True)
class Thresholds:
    """Distances for galleries of 1, 2, 4, ... identities, of `new` and of `trained` images."""

    rate: float
    tables: dict[str, list[float]]
    #: The most identities for which the held-out data supports the rate.
    reach: dict[str, float]
    images_per_identity: dict[str, float]
    #: r images of an identity attract as many strangers as r ** exponent single images.
    exponent: float
    #: With just two training cameras, the thresholds for searches from one to the other.
    cross_camera: dict[str, Any] | None = None

    def threshold(
        self, identities: float, images: int, trained_images: int = 0, cross_camera: bool = False
    ) -> Threshold:
        """For a gallery of so many identities and images, of which so many were trained on."""
        if cross_camera and self.cross_camera is not None:
            return Thresholds(**self.cross_camera).threshold(identities, images, trained_images)
        values, supported = [], True
        for kind in ["new"] * (trained_images < images) + ["trained"] * (trained_images > 0):
            density, table = images / identities / self.images_per_identity[kind], self.tables[kind]
            size = identities * density**self.exponent
            values.append(float(np.interp(math.log2(size), range(len(table)), table)))
            supported &= size <= self.reach[kind]
        return Threshold(min(values), supported)


def calibration(fields: dict[str, Any]) -> Calibration | Thresholds:
    return Thresholds(**fields) if "tables" in fields else Calibration(**fields)
