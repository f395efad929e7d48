"""Checked training data going into a fit, and the modules coming out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..core.labels import JUNK, Labels, check_length, encode
from ..core.parts import Part
from ..core.tensors import Matrix, as_matrix, check_finite
from ..evaluation.thresholds import Calibration
from .pairs import PairLabels
from .reduction import Reduction
from .settings import FitReport
from .spectra import Spectra


@dataclass(frozen=True)
class Labelled:
    """Finite features (N, D) of two or more identities, with a same-person pair among them."""

    features: Tensor
    labels: PairLabels
    notes: Sequence[str] = ()

    @classmethod
    def of(
        cls,
        features: Matrix,
        ids: Labels,
        cameras: Labels | None = None,
        groups: Labels | None = None,
        *,
        role: str = "training",
    ) -> "Labelled":
        x = as_matrix(features, f"{role} features").detach()
        columns: dict[str, Any] = {"ids": ids, "cameras": cameras, "groups": groups}
        for name, column in columns.items():
            check_length(column, len(x), f"{role} {name}")
            if column is not None:
                columns[name] = encode(column, name=name, junk=name == "ids")[0].to(x.device)
        check_finite(x, f"{role} features")
        labels, notes = PairLabels(**columns), []
        named = labels.ids != JUNK
        if not named.all():
            notes.append(
                f"{int((~named).sum()):,} junk rows (id -1, blank or unknown) are left out."
            )
            x, labels = x[named], labels[named]
        identities = len(labels.ids.unique())
        if identities < 2:
            raise ValueError(f"expected {role} rows of two or more identities, got {identities}")
        usable = labels.usable()
        if not usable.partners.any():
            other = " from different groups" if groups is not None else ""
            raise ValueError(
                f"no {role} identity has two rows{other}, so there is no pair to learn from"
            )
        if labels.cameras is not None and usable.cameras is None:
            notes.append("Most identities have one camera, so pairs within a camera count too.")
        check_varied(x, role)
        return cls(x, usable, notes)


def check_varied(x: Tensor, role: str) -> None:
    if all((rows == x[0]).all() for rows in x.split(256)):
        raise ValueError(f"all {role} rows are equal, so they cannot tell identities apart")


@dataclass(frozen=True)
class Fit:
    reductions: Sequence[Reduction]
    spectra: Sequence[Spectra]
    report: FitReport
    #: Calibrates a threshold for a false-accept rate, on held-out identities.
    calibrate: Callable[[float], Calibration | None] = lambda rate: None


def seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def check_columns(x: Tensor, parts: Sequence[Part] | None) -> None:
    needed = max((stop for part in parts or () for _, stop in part.blocks), default=1)
    if x.shape[1] < needed:
        raise ValueError(f"the parts need {needed} feature columns, got {x.shape[1]}")
