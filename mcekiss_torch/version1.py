"""Metrics that release 0.1.0 saved. They keep their tensors and their vectors' layout.

A saved gallery holds those vectors, and names its model by a hash of those tensors.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .core.parts import Span
from .core.precision import inner
from .core.tensors import unit_rows
from .metric.reduction import Reduction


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
