"""What a fit is told, and what it reports."""

import html
from dataclasses import dataclass, field

from ..core.names import FORMS, METHODS

PAPER_PCA, PAPER_RANK, PAPER_XI, PAPER_STEPS, PAPER_LR = 40, 30, 0.1, 50, 0.1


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

    def __post_init__(self) -> None:
        for name, allowed in (("method", METHODS), ("form", ("auto", *FORMS))):
            if getattr(self, name) not in allowed:
                raise ValueError(
                    f"unknown {name} {getattr(self, name)!r}: expected {', '.join(allowed)}"
                )
        for name in ("pca", "floor", "rank", "xi", "lr"):
            value = getattr(self, name)
            if value is not None and not 0 < value < float("inf"):
                raise ValueError(f"expected {name} above zero, got {value}")
        if self.steps is not None and self.steps < 0:
            raise ValueError(f"expected steps of zero or more, got {self.steps}")


@dataclass(frozen=True)
class Shape:
    """The closed form's choices."""

    form: str
    #: β over the mean eigenvalue of Σ₀.
    floor: float
    #: γ. Below 1, directions that the training rows do not span keep some weight.
    negative_weight: float
    #: Whether a row is scaled to length 1 under Σ₁ + βI, which evens out how close rows are to all.
    unit_length: bool

    @property
    def has_tail(self) -> bool:
        return self.negative_weight < 1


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
    #: mAP among held-out identities after each stage. It guides choices; it is not a test score.
    held_out: dict[str, float] = field(default_factory=dict)
    losses: list[float] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def record(self, shape: Shape, why: str) -> None:
        self.form, self.floor = shape.form, shape.floor
        self.negative_weight, self.unit_length = shape.negative_weight, shape.unit_length
        self.notes.append(
            f"{why} a floor of {shape.floor:.2g} mean eigenvalues, a negative weight of "
            f"{shape.negative_weight:g}{', rows of unit length' * shape.unit_length}."
        )

    def lines(self) -> list[str]:
        data = f"{self.rows:,} rows" + (
            f" of {self.identities:,} identities" * bool(self.identities)
        )
        parts = f"{len(self.ranks)} part(s) of up to {max(self.ranks):,} dimensions"
        return [f"{self.method}, {self.form} form, from {data}; {parts}.", *self.notes]

    def __repr__(self) -> str:
        return "\n".join(self.lines())

    def _repr_html_(self) -> str:
        return "<ul>" + "".join(f"<li>{html.escape(line)}</li>" for line in self.lines()) + "</ul>"
