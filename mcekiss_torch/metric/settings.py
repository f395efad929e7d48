"""What a fit is told, and what it reports."""

import html
import operator
from dataclasses import dataclass, field
from numbers import Integral
from typing import Literal

from ..core.names import FORMS, METHODS


@dataclass(frozen=True)
class Settings:
    """`MCEKISS`'s options. None leaves the choice to the method."""

    method: str = "mce"
    form: str = "auto"
    pca: int | None = None
    floor: float | None = None
    rank: int | None = None
    xi: float | None = None
    steps: int | None = None
    lr: float | None = None
    seed: int = 0
    negatives: int | Literal["all"] | None = None
    dims: int | None = None

    def __post_init__(self) -> None:
        for name, allowed in (("method", METHODS), ("form", ("auto", *FORMS))):
            if (value := getattr(self, name)) not in allowed:
                raise ValueError(f"unknown {name} {value!r}: expected {', '.join(allowed)}")
        for name in ("pca", "floor", "rank", "xi", "lr", "dims"):
            value = getattr(self, name)
            if value is not None and not 0 < value < float("inf"):
                raise ValueError(f"expected {name} above zero, got {value}")
        if self.steps is not None and self.steps < 0:
            raise ValueError(f"expected steps of zero or more, got {self.steps}")
        counted = isinstance(self.negatives, Integral) and self.negatives > 0
        if not counted and self.negatives not in (None, "all"):
            raise ValueError(f"expected negatives of 1 or more, or all, got {self.negatives!r}")
        object.__setattr__(self, "seed", operator.index(self.seed))


@dataclass
class FitReport:
    """What `fit` chose and why. Print it."""

    method: str
    form: str = ""
    rows: int = 0
    identities: int = 0
    #: Dimensions kept, per part.
    ranks: list[int] = field(default_factory=list)
    #: The smoothing floor, as a multiple of Σ₀'s mean eigenvalue.
    floor: float | None = None
    #: The weight γ in M = Σ₁⁻¹ − γ Σ₀⁻¹.
    negative_weight: float = 1.0
    unit_length: bool = False
    spectrum_steps: int = 0
    eigenvector_steps: int = 0
    cosine_won: bool = False
    euclidean_won: bool = False
    #: mAP among held-out identities after each stage. It guides choices; it is not a test score.
    held_out: dict[str, float] = field(default_factory=dict)
    losses: list[float] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def lines(self) -> list[str]:
        data = f"{self.rows:,} rows" + f" of {self.identities:,} identities" * (self.identities > 0)
        parts = f"{len(self.ranks)} part(s) of up to {max(self.ranks):,} dimensions"
        return [f"{self.method}, {self.form} form, from {data}; {parts}.", *self.notes]

    def __repr__(self) -> str:
        return "\n".join(self.lines())

    def _repr_html_(self) -> str:
        return "<ul>" + "".join(f"<li>{html.escape(line)}</li>" for line in self.lines()) + "</ul>"
