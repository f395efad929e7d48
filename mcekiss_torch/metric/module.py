"""The MCE-KISS metric as a module."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..core.embedding import Embedding
from ..core.labels import Labels
from ..core.parts import Part, as_parts
from ..core.precision import no_autocast
from ..core.processes import on_first
from ..core.tensors import Matrix, as_matrix
from ..evaluation.thresholds import Calibration, check_rate
from .fitting import fit_ids, fitting_mode, gather_shards
from .frozen import Factor, FrozenMetric, accept
from .listed_pairs import fit_listed_pairs
from .problem import Fit, Labelled
from .reduction import Reduction
from .settings import FitReport, Settings
from .spectra import Spectra, embedding, join, project

STATE_VERSION = 1


class MCEKISS(nn.Module):
    """δ(x, y) = (x − y)ᵀ (Σ₁⁻¹ − Σ₀⁻¹) (x − y), summed over parts, after a fitted reduction.

    `MCEKISS()` is empty until `fit` or `load_state_dict`. `MCEKISS(width)` starts near the cosine
    distance, for training with `MCELoss(metric=...)`. The parameters are in `spectra`.

    parts: groups of columns with a metric each, such as a descriptor's `parts`.
    method: `mce`, `smoothed`, `mce-paper`, `kiss`, `xqda` or `euclidean`.
    form: `auto`, `indefinite`, `psd` (negative directions dropped) or `cosine` (then unit length).
    pca: dimensions per part. floor: the smoothing, in mean eigenvalues of Σ₀.
    steps: the gradient steps of `mce-paper`, or the most that `mce` may take.
    rank: the eigenvectors kept (k) by `mce-paper` or a fresh metric. xi, lr: for `mce-paper`.
    """

    _anchor: Tensor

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
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.settings = Settings(method, form, pca, floor, rank, xi, steps, lr, seed)
        self.parts = None if parts is None else as_parts(parts)
        self.width, self.form = width, form
        self.report: FitReport | None = None
        self.calibration: Calibration | None = None
        self.reductions, self.spectra = nn.ModuleList(), nn.ModuleList()
        # Records `.to()` while there are no parameters yet.
        self.register_buffer("_anchor", torch.empty(0), persistent=False)
        if width is not None:
            self._start_fresh(width)

    def fit(
        self,
        features: Matrix,
        ids: Labels,
        cameras: Labels | None = None,
        *,
        groups: Labels | None = None,
        validation: Sequence[Any] | None = None,
        false_accept_rate: float | None = None,
        distributed: bool = False,
    ) -> Self:
        """Fit on training people's features (N, D), replacing the parameters. See `report` after.

        Same-person pairs within a camera or within a group (a burst, a track) do not count.
        `validation=(features, ids[, cameras[, groups]])` are other people to make every choice on.
        `false_accept_rate` also sets `calibration`. With `distributed`, every process calls this
        with its own rows, and all end with the same metric.
        """
        if false_accept_rate is not None:
            check_rate(false_accept_rate)
        if validation is not None and not (
            isinstance(validation, tuple | list) and 2 <= len(validation) <= 4
        ):
            raise ValueError("expected validation=(features, ids) or (features, ids, cameras)")
        arguments = (features, ids, cameras, groups)
        if distributed:
            arguments = gather_shards(*arguments)
            validation = None if validation is None else gather_shards(*validation)
        x = self._training_matrix(arguments[0])

        def work() -> dict[str, Tensor] | None:
            with fitting_mode(x.device):
                data, held = Labelled.of(x, *arguments[1:]), None
                if validation is not None:
                    rows = as_matrix(validation[0], "validation features").to(x)
                    held = Labelled.of(rows, *validation[1:], role="validation")
                fit = fit_ids(data, self.settings, self.parts, held)
                rate = false_accept_rate
                self._adopt(fit, x, None if rate is None else fit.calibrate(rate))
            return {k: v.cpu() for k, v in self.state_dict().items()} if distributed else None

        state = on_first(work, distributed)
        if state is not None:
            self.to(x.device, x.dtype).load_state_dict(state)
        return self

    def fit_pairs(self, first: Matrix, second: Matrix, same: Labels) -> Self:
        """Fit the closed form on pairs of rows (N, D); `same` (N,) marks those of one person."""
        x = self._training_matrix(first)
        with fitting_mode(x.device):
            fit = fit_listed_pairs(
                x, as_matrix(second).detach().to(x), same, self.settings, self.parts
            )
            self._adopt(fit, x, None)
        return self

    def forward(self, query: Matrix, gallery: Matrix | None = None) -> Tensor:
        """Squared distances (Q, G); smaller is closer. The indefinite form's can be negative."""
        q, *others = self._embed(
            query, *(() if gallery is None or gallery is query else (gallery,))
        )
        with no_autocast(q.vectors.device):
            return q.distances(others[0] if others else q)

    def paired(self, first: Matrix, second: Matrix) -> Tensor:
        """The squared distance from each row to the other side's: (N,)."""
        a, b = self._embed(first, second)
        if len(a) != len(b):
            raise ValueError(f"expected as many rows on each side, got {len(a)} and {len(b)}")
        return a.paired(b)

    def embed(self, features: Matrix) -> Embedding:
        """Vectors (N, R), and in the indefinite form a signed weight per column."""
        return self._embed(features)[0]

    def transform(self, features: Matrix) -> Tensor:
        """Vectors (N, R) whose squared Euclidean distance is the metric."""
        if self.form == "indefinite":
            raise ValueError(
                'no vectors have an indefinite metric as their distance: fit with form="psd", '
                "or use freeze() for query and gallery vectors"
            )
        return self.embed(features).vectors

    @torch.no_grad()
    def freeze(self) -> FrozenMetric:
        """The metric as it is now, as layers with no parameters and no orthonormalisation."""
        pairs = self._pairs()
        with no_autocast(self._anchor.device):
            # A shallow copy shares the large buffers, but moves between devices on its own.
            factors = [Factor(_shallow(reduction), spectra) for reduction, spectra in pairs]
        return FrozenMetric(factors, self.form, self.width or 0).eval()

    def get_extra_state(self) -> Tensor:
        """Everything but the tensors, as JSON bytes, so that a state dict holds only tensors."""
        state = {
            "version": STATE_VERSION,
            "settings": asdict(self.settings),
            "parts": self.parts and [asdict(part) for part in self.parts],
            "width": self.width,
            "form": self.form,
            "reductions": [r.settings() for r in self.reductions if isinstance(r, Reduction)],
            "report": self.report and asdict(self.report),
            "calibration": self.calibration and asdict(self.calibration),
        }
        return torch.tensor(
            list(json.dumps(state, default=lambda x: x.item()).encode()), dtype=torch.uint8
        )

    def set_extra_state(self, state: Tensor) -> None:
        """Already done: `_load_from_state_dict` reads it together with the tensors' shapes."""

    def extra_repr(self) -> str:
        if self.report is not None:
            return str(self.report)
        return f"width={self.width}, form={self.form}" if self.spectra else "not fitted"

    def _repr_html_(self) -> str | None:
        return None if self.report is None else "<b>MCEKISS</b>" + self.report._repr_html_()

    def _pairs(self) -> list[tuple[Reduction, Spectra]]:
        if not self.spectra:
            raise RuntimeError("this MCEKISS is empty: call fit, load a state dict or give a width")
        return list(zip(self.reductions, self.spectra, strict=True))  # type: ignore[arg-type]

    def _embed(self, *sides: Matrix) -> list[Embedding]:
        """Embed each side, orthonormalising once for all."""
        pairs = self._pairs()
        rows = [accept(side, self.width or 0, self._anchor) for side in sides]
        dtype = torch.promote_types(rows[0].dtype, rows[-1].dtype)
        with no_autocast(self._anchor.device):
            factors = [(r, *spectra.factor(), spectra.log_tail is not None) for r, spectra in pairs]
            weights = torch.cat([factor[2] for factor in factors])
            return [
                embedding(
                    join(
                        [
                            project(reduce(x.to(dtype)), basis, tail)
                            for reduce, basis, _, tail in factors
                        ]
                    ),
                    weights,
                    self.form,
                )
                for x in rows
            ]

    def _training_matrix(self, features: Matrix) -> Tensor:
        """On the features' device, unless they are on the CPU and the module has been moved."""
        x = as_matrix(features, "training features").detach()
        device = self._anchor.device if x.device.type == "cpu" else x.device
        return x.to(device, torch.promote_types(x.dtype, self._anchor.dtype))

    def _start_fresh(self, width: int) -> None:
        parts = self.parts or (Part("all", ((0, width),)),)
        if width < 1 or any(stop > width for part in parts for _, stop in part.blocks):
            raise ValueError(f"expected a width of 1 or more that covers the parts, got {width}")
        self.form = "cosine" if self.form == "auto" else self.form
        for part in parts:
            rank = min(self.settings.rank or part.width, part.width)
            self.reductions.append(Reduction(part.blocks))
            # With equal eigenvalues, turning the eigenvectors would have no gradient.
            self.spectra.append(Spectra.isotropic(self._anchor, part.width, rank, slope=0.2))

    def _adopt(self, fit: Fit, x: Tensor, calibration: Calibration | None) -> None:
        self.reductions, self.spectra = nn.ModuleList(fit.reductions), nn.ModuleList(fit.spectra)
        self.width, self.form, self._anchor = x.shape[1], fit.report.form, x.new_empty(0)
        self.report, self.calibration = fit.report, calibration

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any) -> None:
        if prefix + "_extra_state" in state_dict:
            self._restructure(
                {k[len(prefix) :]: v for k, v in state_dict.items() if k.startswith(prefix)}
            )
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _restructure(self, tensors: Mapping[str, Tensor]) -> None:
        """Take a saved metric's structure, keeping parameters that an optimiser may hold."""
        state = json.loads(bytes(tensors["_extra_state"].byte().tolist()))
        if state["version"] > STATE_VERSION:
            raise ValueError("this metric was saved by a newer mcekiss-torch: upgrade to load it")
        if not self.spectra and any(t.dtype == torch.float64 for t in tensors.values()):
            self._anchor = self._anchor.double()

        def blanks(start: str) -> dict[str, Any]:
            found = {k[len(start) :]: v for k, v in tensors.items() if k.startswith(start)}
            return {name: self._anchor.new_empty(value.shape) for name, value in found.items()}

        layout = list(enumerate(state["reductions"]))
        self.reductions = nn.ModuleList(
            Reduction(**s, **blanks(f"reductions.{i}.")) for i, s in layout
        )
        spectra = nn.ModuleList(Spectra(**blanks(f"spectra.{i}.")) for i, _ in layout)
        if _shapes(spectra) != _shapes(self.spectra):
            self.spectra = spectra
        self.settings, self.width, self.form = (
            Settings(**state["settings"]),
            state["width"],
            state["form"],
        )
        parts = [Part(p["name"], tuple(map(tuple, p["blocks"]))) for p in state["parts"] or ()]
        self.parts = tuple(parts) or None
        self.report = state["report"] and FitReport(**state["report"])
        self.calibration = state["calibration"] and Calibration.from_dict(state["calibration"])


def _shapes(module: nn.Module) -> dict[str, torch.Size]:
    return {name: parameter.shape for name, parameter in module.named_parameters()}


def _shallow(reduction: Reduction) -> Reduction:
    buffers: dict[str, Any] = dict(reduction.named_buffers())
    return Reduction(**reduction.settings(), **buffers)
