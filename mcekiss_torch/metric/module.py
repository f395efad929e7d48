"""The distance as a module, with its parameters and its state dict."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from ..core.embedding import Embedding
from ..core.fingerprints import fingerprint
from ..core.parts import Part, as_parts, consecutive, whole
from ..core.precision import full_precision
from ..core.tensors import Matrix
from ..core.threads import each
from ..evaluation.doubts import Doubts
from ..evaluation.verdicts import Calibration
from . import version1
from .cohort import Cohort
from .frozen import Frame, FrozenMetric, accept, project
from .reduction import Reduction
from .settings import FitReport, Settings
from .spectra import Factor, Spectra

STATE_VERSION = 2
#: With equal eigenvalues, turning a fresh metric's eigenvectors would have no gradient.
FRESH_SLOPE = 0.2


class Mahalanobis(nn.Module):
    """δ(x, y) = (x − y)ᵀ (Σ₁⁻¹ − Σ₀⁻¹) (x − y), summed over parts, after a fitted reduction.

    `MCEKISS` adds the ways to fit it, and describes the options.
    """

    _anchor: Tensor
    # Lists of modules, which torch cannot type: a `Reduction` and a `Spectra` per part.
    reductions: Any
    spectra: Any

    def __init__(
        self,
        width: int | None = None,
        *,
        parts: Iterable[Any] | None = None,
        method: str = "mce",
        form: str = "auto",
        pca: int | None = None,
        floor: float | None = None,
        rank: int | None = None,
        xi: float | None = None,
        steps: int | None = None,
        lr: float | None = None,
        negatives: int | Literal["all"] | None = None,
        dims: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.settings = Settings(
            method, form, pca, floor, rank, xi, steps, lr, seed, negatives, dims
        )
        self.parts = None if parts is None else as_parts(parts)
        self.width, self.form = width, form
        self.report: FitReport | None = None
        #: Training rows whose labels look wrong, by their numbers. A file does not keep them.
        self.doubts = Doubts()
        self._calibrated: tuple[Any, str] = None, ""
        self.reductions, self.spectra = nn.ModuleList(), nn.ModuleList()
        self.cohort: Cohort | None = None
        self.frame: Frame | None = None
        # Records `.to()` while there are no parameters yet.
        self.register_buffer("_anchor", torch.empty(0), persistent=False)
        if width is not None:
            self._start_fresh(width)

    @classmethod
    def of(cls, spectra: Sequence[Spectra], form: str) -> Self:
        """The metric of these spectra, on rows that hold their coordinates side by side."""
        metric = cls(form=form).to(spectra[0].eigenvectors)
        spans = consecutive(part.eigenvectors.shape[1] + part.extra for part in spectra)
        metric.reductions.extend(Reduction([span]) for span in spans)
        metric.spectra.extend(spectra)
        metric.width = spans[-1][1]
        return metric

    @property
    def calibration(self) -> Calibration | version1.Thresholds | None:
        """What gives a gallery's verdicts. It is None once the parameters or the form change."""
        found, state = self._calibrated
        return found if found and state == _stamp(self.spectra.state_dict(), self.form) else None

    @calibration.setter
    def calibration(self, found: Calibration | None) -> None:
        self._calibrated = found, _stamp(self.spectra.state_dict(), self.form)

    def adopt(self, fitted: Any, width: int, notes: Sequence[str], **counts: int) -> Self:
        """Take over a fitted metric's modules and findings. The settings stay."""
        for name in (
            "reductions",
            "spectra",
            "cohort",
            "frame",
            "form",
            "doubts",
            "_calibrated",
            "_anchor",
        ):
            setattr(self, name, getattr(fitted, name))
        self.width, notes = width, [*notes, *fitted.report.notes]
        self.report = replace(fitted.report, method=self.settings.method, notes=notes, **counts)
        return self

    def forward(self, query: Matrix, gallery: Matrix | None = None) -> Tensor:
        """Squared distances (Q, G); smaller is closer. The indefinite form's can be negative."""
        sides = self._embed(*([query] if gallery is None or gallery is query else [query, gallery]))
        return sides[0].distances(sides[-1])

    def paired(self, first: Matrix, second: Matrix) -> Tensor:
        """The squared distance from each row to the other side's: (N,)."""
        a, b = self._embed(first, second)
        if len(a) != len(b):
            raise ValueError(f"expected as many rows on each side, got {len(a)} and {len(b)}")
        return a.paired(b)

    def embed(self, features: Matrix, *, narrow: bool = False) -> Embedding:
        """Vectors (N, R), and in the indefinite form a signed weight per column.

        `narrow` halves that form's width, by a diagonalisation that `no_grad` lets it remember.
        """
        return self._embed(features, narrow=narrow)[0]

    def transform(self, features: Matrix) -> Tensor:
        """Vectors (N, R) whose squared Euclidean distance is the metric."""
        if self.form == "indefinite":
            raise ValueError(
                'no vectors have an indefinite metric as their distance: fit with form="psd", '
                "or use freeze() for query and gallery vectors"
            )
        return self.embed(features).vectors

    @torch.no_grad()
    def freeze(self, compact: bool = True) -> FrozenMetric:
        """What searches rank by: δ as it is now, less gallery offsets, as fixed layers.

        Without `compact`, the vectors keep all their columns, like `embed`'s.
        """
        factors = self.factors(narrow=True)
        layers = self.reductions, factors, self._last(factors), self.cohort
        return FrozenMetric(*layers, self.form, self.width or 0, compact).eval()

    def gate(self, false_accept_rate: float = 0.01, *, extrapolate: bool = False) -> float:
        """The δ below which this share of pairs of different people lie. Not for searches."""
        if not isinstance(found := self.calibration, Calibration):
            raise ValueError("this metric has no calibration to take a gate from: call `calibrate`")
        return found.gate(false_accept_rate, extrapolate)

    def get_extra_state(self) -> Tensor:
        """Everything but the tensors, as JSON bytes, so that a state dict holds only tensors."""
        state = {
            "version": STATE_VERSION,
            "settings": asdict(self.settings),
            "parts": self.parts and [asdict(part) for part in self.parts],
            "width": self.width,
            "form": self.form,
            "reductions": [r.settings() for r in self.reductions],
            "spectra": [s.settings() for s in self.spectra],
            "report": self.report and asdict(self.report),
            "calibration": (calibration := self.calibration) and asdict(calibration),
        }
        text = json.dumps(state, default=lambda x: x.item())
        return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8).clone()

    def set_extra_state(self, state: Tensor) -> None:
        """Already done: `_load_from_state_dict` reads it together with the tensors' shapes."""

    def extra_repr(self) -> str:
        if self.report is not None:
            return str(self.report)
        return f"width={self.width}, form={self.form}" if self.spectra else "not fitted"

    def _repr_html_(self) -> str | None:
        return None if self.report is None else "<b>MCEKISS</b>" + self.report._repr_html_()

    def factors(self, narrow: bool = False) -> list[Factor]:
        """Each part's distance, as weighted squares."""
        if not self.spectra:
            raise RuntimeError("this MCEKISS is empty: call fit, load a state dict or give a width")
        factor = partial(Spectra.factor, positive=self.form != "indefinite", narrow=narrow)
        with full_precision(device := self._anchor.device):
            diagonalizes = narrow or (self.form != "indefinite" and not torch.is_grad_enabled())
            return each(factor, self.spectra, device, threaded=diagonalizes)

    def _embed(self, *sides: Matrix, narrow: bool = False) -> list[Embedding]:
        """Embed each side, factorising once for all."""
        last = self._last(factors := self.factors(narrow))
        rows = [accept(side, self.width or 0, self._anchor) for side in sides]
        dtype = torch.promote_types(rows[0].dtype, rows[-1].dtype)
        reduced = ((reduce(x.to(dtype)) for reduce in self.reductions) for x in rows)
        return [project(parts, factors, self.form, last) for parts in reduced]

    def _last(self, factors: Sequence[Factor]) -> Factor | None:
        with full_precision(self._anchor.device):
            return None if self.frame is None else self.frame.factor(factors, self.form)

    def _start_fresh(self, width: int) -> None:
        parts = self.parts or whole(width)
        if width < 1 or any(stop > width for part in parts for _, stop in part.blocks):
            raise ValueError(f"expected a width of 1 or more that covers the parts, got {width}")
        if self.settings.dims:
            raise ValueError("dims caps the vectors of a fit: give no width with it")
        self.form = "cosine" if self.form == "auto" else self.form
        for part in parts:
            rank = min(self.settings.rank or part.width, part.width)
            self.reductions.append(Reduction(part.blocks))
            self.spectra.append(Spectra.isotropic(self._anchor, part.width, rank, FRESH_SLOPE))

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any) -> None:
        if prefix + "_extra_state" in state_dict:
            self._restructure(_below(prefix, state_dict))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _restructure(self, tensors: Mapping[str, Tensor]) -> None:
        """Take a saved metric's structure, keeping parameters that an optimiser may hold."""
        state = json.loads(bytes(tensors["_extra_state"].byte().tolist()))
        if state["version"] > STATE_VERSION:
            raise ValueError("this metric was saved by a newer mcekiss-torch: upgrade to load it")
        if not self.spectra and any(t.dtype == torch.float64 for t in tensors.values()):
            self._anchor = self._anchor.double()

        def blanks(start: str) -> dict[str, Any]:
            return {k: self._anchor.new_empty(x.shape) for k, x in _below(start, tensors).items()}

        state = version1.upgraded(state)
        self.reductions = nn.ModuleList(
            version1.reduction_kind(settings)(**settings, **blanks(f"reductions.{i}."))
            for i, settings in enumerate(state["reductions"])
        )
        spectra = nn.ModuleList(
            Spectra(**settings, **blanks(f"spectra.{i}."))
            for i, settings in enumerate(state["spectra"])
        )
        if _shapes(spectra) == _shapes(self.spectra):
            for new, old in zip(spectra, self.spectra, strict=True):
                new._parameters.update(old._parameters)
        self.spectra, self.settings = spectra, Settings(**state["settings"])
        self.cohort = Cohort(**blanks("cohort.")) if "cohort.rows" in tensors else None
        self.frame = Frame(**blanks("frame.")) if "frame.rows" in tensors else None
        self.width, self.form = state["width"], state["form"]
        parts = [Part(p["name"], tuple(map(tuple, p["blocks"]))) for p in state["parts"] or ()]
        self.parts = tuple(parts) or None
        self.report = state["report"] and FitReport(**state["report"])
        calibration = state["calibration"] and version1.calibration(state["calibration"])
        self._calibrated = calibration, _stamp(_below("spectra.", tensors), self.form)
        self.doubts = Doubts()


def _stamp(spectra: Mapping[str, Tensor], form: str) -> str:
    return form + fingerprint(spectra)


def _below(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name[len(prefix) :]: x for name, x in tensors.items() if name.startswith(prefix)}


def _shapes(module: nn.Module) -> dict[str, torch.Size]:
    return {name: parameter.shape for name, parameter in module.named_parameters()}
