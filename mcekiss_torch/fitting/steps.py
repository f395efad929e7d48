"""The default's gradient steps: `MCELoss`, on the metric's eigenvalues and then its eigenvectors.

Each kind goes through a parametrisation that ties the metric's own parameters together.
"""

import copy
import itertools
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.func import functional_call
from torch.nn import Parameter

from ..core.devices import release_memory
from ..core.pairs import sample_rows
from ..core.precision import inner
from ..core.threads import each
from ..metric import Mahalanobis, MCELoss, Spectra
from ..metric.frozen import project
from ..metric.loss import mce_terms, standardized
from . import recipe
from .descent import Descent
from .folds import Fold, Out, Survey, seeded

#: Values for a metric's parameters, by their names.
Values = dict[str, Tensor]


def with_values(metric: Mahalanobis, values: Values) -> Mahalanobis:
    """A copy that has these parameters, and shares the others."""
    memo = {id(p): Parameter(values.get(name, p), False) for name, p in metric.named_parameters()}
    return copy.deepcopy(metric, memo)


def corrected(metric: Mahalanobis, floors: Sequence[float], correction: Tensor) -> Values:
    """θ, moved by a smooth function of its height above the floor, and each part's weight.

    Folds have different eigenvectors, but can share that function. `correction` holds seven numbers
    for all parts, then each part's offsets from them.
    """
    values = {}
    for i, (floor, own) in enumerate(zip(floors, correction[0] + correction[1:], strict=True)):
        spectra, apart = metric.spectra[i], recipe.PARTING_RATE * own[3:6]
        slopes = torch.stack([own[:3] + apart, own[:3] - apart])
        for name, theta in spectra.named_parameters():
            if name == "log_length":
                values[f"spectra.{i}.{name}"] = theta + own[6] / 2
            elif name != "eigenvectors":
                height = (theta.exp() / floor).log().view(2, -1)
                steep = recipe.HEIGHT_SCALE * height.clamp_max(recipe.MOST_HEIGHT)
                traits = torch.stack([torch.ones_like(height), -torch.expm1(-height), steep], 2)
                values[f"spectra.{i}.{name}"] = theta + (traits @ slopes[:, :, None]).view_as(theta)
    return values


def train_eigenvalues(
    folds: Sequence[Fold], metrics: Sequence[Mahalanobis], floors: Sequence[float], steps: int
) -> tuple[Tensor, list[float]]:
    """The correction that lowers the loss on people whom each fold's covariances never saw.

    On the covariances' own pairs the loss is already near zero, and descending on it only overfits.
    """
    correction = folds[0].features.new_zeros((1 + len(floors), 7)).requires_grad_()

    def loss(fold: Fold, metric: Mahalanobis) -> Tensor:
        values = corrected(metric, floors, correction)
        return _loss(metric, values, fold.features, fold.masks, recipe.VALUE_LOSS)

    turns = [partial(loss, *turn) for turn in zip(folds, metrics, strict=True)]
    losses = _descend(correction, turns, folds, steps)
    return correction.detach(), losses


def weigh_parts(folds: Sequence[Fold], metrics: Sequence[Mahalanobis]) -> Tensor:
    """The `correction` that only weighs the parts for the least loss, and keeps δ's spread.

    The parts' distances add, so they are computed once.
    """
    batches = []
    for fold, metric in zip(folds, metrics, strict=False):
        some = slice(None, None, 1 + len(fold.features) // recipe.SEARCH_ROWS)
        parts = zip(metric.reductions, metric.factors(), strict=True)
        vectors = (project([reduce(fold.features)], [f], metric.form) for reduce, f in parts)
        shares = torch.stack([z[some].distances(z) for z in vectors], 2)
        batches.append((shares, *(mask[some] for mask in fold.masks)))
    logs = shares.new_zeros(shares.shape[2]).requires_grad_()

    def loss(shares: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
        distances = standardized(shares @ logs.exp(), negative)
        return mce_terms(distances, positive, negative, symmetric=False, **recipe.VALUE_LOSS).mean()

    _descend(logs, [partial(loss, *batch) for batch in batches], folds, recipe.VALUE_STEPS)
    logs = logs.detach() + (shares.sum(2).std() / (shares @ logs.exp()).std()).log().nan_to_num(0)
    correction = logs.new_zeros((1 + len(logs), 7))
    correction[1:, 0], correction[1:, 6] = -logs, logs  # Without unit length, and with it.
    return correction


def _descend(
    numbers: Tensor, losses: Sequence[Callable[[], Tensor]], folds: Sequence[Fold], steps: int
) -> list[float]:
    """Take the folds' losses in turn. The fewer their identities, the more is pulled to zero."""
    pull = recipe.VALUE_PULL / sum(len(fold.labels.paired_identities()) for fold in folds) ** 0.5

    def pulled(loss: Callable[[], Tensor]) -> Tensor:
        return loss() + pull * numbers.square().sum()

    descent = Descent([numbers], [recipe.VALUE_LR])
    turns = itertools.islice(itertools.cycle(losses), steps)
    return [descent.step(partial(pulled, loss)) for loss in turns]


class EigenvectorTrainer:
    """Moves both Gaussians' eigenvectors by one linear map. Left apart, the two overfit.

    It trains the same metric in the coordinates where Σ₁ is white. There both have the same
    eigenvectors, which Δ is added to, and a step takes under a third of the work.
    The rows get noise as large as the floor, which keeps the steps from undoing the smoothing.
    The map that is used is a running average.
    """

    def __init__(
        self, metric: Mahalanobis, floors: Sequence[float], survey: Survey, out: Out, seed: int
    ) -> None:
        release_memory()
        self._survey, self._generator = survey, seeded(seed)
        self._rows = survey.training_rows(out)
        self._labels = survey.labels[self._rows]
        self._white, self._frames = _in_white_frames(metric, survey.device)
        self._noise = _noise(metric, floors)
        self._maps = {
            name: torch.zeros_like(self._white.get_parameter(name)).requires_grad_()
            for name in self._frames
        }
        self._averages = {name: torch.zeros_like(delta) for name, delta in self._maps.items()}
        rates = [recipe.VECTOR_LR / len(frame) ** 0.5 for frame in self._frames.values()]
        self._descent = Descent(list(self._maps.values()), rates, recipe.VECTOR_DECAY)

    def step(self) -> float:
        loss = self._descent.step(self._loss)
        for name, average in self._averages.items():
            average.lerp_(self._maps[name], recipe.VECTOR_AVERAGING)
        return loss

    def metric(self) -> Mahalanobis:
        """On the reduced rows. Its eigenvectors are not orthonormal; `diagonalized` mends that."""
        release_memory()
        moved = self._moved(self._averages)
        values = {name: inner(self._frames[name], x[0].T)[None] for name, x in moved.items()}
        return with_values(self._white, values)

    def _moved(self, maps: Values) -> Values:
        return {name: self._white.get_parameter(name) + delta for name, delta in maps.items()}

    def _loss(self) -> Tensor:
        generator = self._generator
        rows = sample_rows(self._labels, recipe.VECTOR_BATCH, generator, recipe.ROWS_PER_IDENTITY)
        x = self._survey.features[self._rows[rows]].to(self._noise)
        x.addcmul_(torch.randn(x.shape, generator=generator).to(x), self._noise)
        parts = x.split([reduction.width for reduction in self._white.reductions], 1)
        for y, frame in zip(parts, self._frames.values(), strict=True):
            y[:, : len(frame)] = inner(y[:, : len(frame)], frame.T)
        masks = self._labels[rows].masks()
        return _loss(self._white, self._moved(self._maps), x, masks, recipe.VECTOR_LOSS)


def _noise(metric: Mahalanobis, floors: Sequence[float]) -> Tensor:
    """A deviation for each column of the reduced rows. The sketches get none."""
    deviations = []
    for spectra, floor in zip(metric.spectra, floors, strict=True):
        deviations += [(recipe.VECTOR_NOISE * floor) ** 0.5] * spectra.eigenvectors.shape[1]
        deviations += [0.0] * spectra.extra
    return torch.tensor(deviations).to(spectra.eigenvectors)


def _in_white_frames(metric: Mahalanobis, device: torch.device) -> tuple[Mahalanobis, Values]:
    """The metric where each Σ₁ is white, and the frames that lead there, by eigenvectors' names."""
    frames, values = {}, {}
    for i, (frame, vectors, logs) in enumerate(each(_whitened, metric.spectra, device)):
        frames[f"spectra.{i}.eigenvectors"] = frame
        values[f"spectra.{i}.eigenvectors"] = vectors[None]
        values[f"spectra.{i}.log_eigenvalues"] = logs
    return with_values(metric, values), frames


def _whitened(spectra: Spectra) -> tuple[Tensor, Tensor, Tensor]:
    """Axes (K, K) that make Σ₁ white. Along them, the eigenvectors and log-eigenvalues of both."""
    vectors, roots = spectra.eigenvectors, (spectra.log_eigenvalues / 2).exp()
    white = vectors[0] / roots[0]
    relative = inner(white.T, (vectors[1] * roots[1]).T).double()
    ratios, rotation = torch.linalg.eigh(relative @ relative.T)
    logs = ratios.clamp_min(torch.finfo(ratios.dtype).eps).log().to(white)
    return white, rotation.to(white).contiguous(), torch.stack([torch.zeros_like(logs), logs])


def diagonalized(metric: Mahalanobis) -> Mahalanobis:
    """The same Gaussians, with orthonormal eigenvectors again."""

    def diagonal(spectra: Spectra) -> tuple[Tensor, Tensor]:
        logs = spectra.log_eigenvalues
        roots = spectra.eigenvectors.double() * (logs.double() / -2).exp()[:, None]
        precisions, vectors = torch.linalg.eigh(roots @ roots.mT)
        return vectors.to(logs).contiguous(), -precisions.log().to(logs)

    values = {}
    for i, found in enumerate(each(diagonal, metric.spectra, next(metric.parameters()).device)):
        values[f"spectra.{i}.eigenvectors"], values[f"spectra.{i}.log_eigenvalues"] = found
    return with_values(metric, values)


def _loss(
    metric: Mahalanobis,
    values: Values,
    x: Tensor,
    masks: Sequence[Tensor],
    options: dict[str, float],
) -> Tensor:
    loss = MCELoss(metric, standardize=True, distributed=False, **options)
    named = {f"metric.{name}": value for name, value in values.items()}
    return functional_call(loss, named, (x, None, masks), tie_weights=False)
