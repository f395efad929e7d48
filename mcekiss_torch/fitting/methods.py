"""From a user's arguments to a fitted metric."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..core.devices import CPU, default_device
from ..core.names import DEFAULT_FALSE_ACCEPT_RATE
from ..core.parts import whole
from ..core.precision import full_precision
from ..data.rows import Rows, checked_batch, checked_pairs, tensor_rows, working_type
from ..evaluation.calibration import Rehearsal, calibrate, independent_searches
from ..evaluation.doubts import Doubts
from ..evaluation.verdicts import check_rate
from ..metric import Mahalanobis
from ..metric.statistics import second_moment
from . import recipe
from .baselines import PAPER_METHODS, fit_baseline, paper_metric
from .closed_form import ClosedForms, Shape, finish
from .default import fit_default
from .folds import Fold, Out, some_rows
from .task import Task
from .unlabelled import Take, guess_ids, mark_guessed

#: The methods that make choices on held-out identities. The others are in `baselines`.
CHOOSING_METHODS = ("mce", "smoothed")


@contextmanager
def _fitting_mode(device: torch.device) -> Iterator[None]:
    """Full precision and no graph, but able to take steps even inside `inference_mode`."""
    with torch.inference_mode(False), torch.no_grad(), full_precision(device), default_device(CPU):
        yield


def fit_rows(metric: Mahalanobis, rows: Rows, validation: Any, rate: float | None) -> Any:
    """Fit the metric, by its own settings and parts. If that fails, it stays as it was."""
    settings, parts, width = metric.settings, metric.parts, rows.like.shape[1]
    if rate is not None:
        check_rate(rate)
    if width < (needed := max((b for part in parts or () for _, b in part.blocks), default=1)):
        raise ValueError(f"the parts need {needed} feature columns, got {width}")
    with _fitting_mode(rows.like.device):
        if settings.method in CHOOSING_METHODS:
            held = None
            if validation is not None:
                held = _other_people(validation, rows.like, rows.distributed, "validation")
            task = Task(rows, settings, held, rate or DEFAULT_FALSE_ACCEPT_RATE)
            fitted = fit_default(task, parts or whole(width))
        elif validation is None:
            fitted = fit_baseline(Task(rows, settings, None, rate), parts)
        else:
            raise ValueError(f"{settings.method} chooses nothing, so it has no use for validation")
    identities = len(rows.labels.ids.unique())
    return metric.adopt(fitted, width, rows.notes, rows=len(rows.labels), identities=identities)


def fit_guessed(
    metric: Mahalanobis,
    take: Take,
    count: int,
    views: Sequence[Any],
    rows: Callable[[Tensor], Rows],
    rate: float | None,
) -> Any:
    """Guess ids from the features that `take` gives, and fit on the `rows` with those."""
    with _fitting_mode(CPU):
        ids = guess_ids(take, count, metric.parts, views[0], views[1], metric.settings.seed)
    return mark_guessed(fit_rows(metric, rows(ids), None, rate), ids)


def fit_unlabelled(
    metric: Mahalanobis, features: Any, views: Sequence[Any], rate: float | None, anchor: Tensor
) -> Any:
    x = checked_batch(features, (None, *views), "training")

    def take(rows: Any, then: Callable[[Tensor], Tensor]) -> Tensor:
        blocks = torch.from_numpy(rows).split(recipe.SEARCH_ROWS)
        return torch.cat([then(x[block]).cpu() for block in blocks])

    return fit_guessed(
        metric, take, len(x), views, lambda ids: tensor_rows(x, (ids, *views), anchor), rate
    )


def fit_listed_pairs(metric: Mahalanobis, sides: Sequence[Any], same: Any, anchor: Tensor) -> Any:
    """The closed form on the listed pairs' covariances, with the choices of a fit on their rows."""
    (x, positive), settings = checked_pairs(sides, same), metric.settings
    if settings.method not in (*PAPER_METHODS, *CHOOSING_METHODS):
        raise ValueError(f"{settings.method} does not fit from pairs: use another method")
    if settings.dims:
        raise ValueError("dims needs a fit on labelled rows: use `fit`")
    like = working_type(x, anchor)
    fitted: Any = Mahalanobis(parts=metric.parts).to(like)
    fitted.settings = replace(settings, steps=0)

    def covariances(part: int, _: Out = None) -> Tensor:
        blocks = (fitted.reductions[part](block.to(like)) for block in x.split(recipe.CHUNK_ROWS))
        differences = torch.sub(*torch.cat(list(blocks)).chunk(2))
        return torch.stack([second_moment(differences[k]) for k in (positive, ~positive)])

    with _fitting_mode(like.device):
        rows, ids = _linked(x, positive)
        if settings.method in PAPER_METHODS:
            ids = torch.arange(len(rows)) % 2  # Only its PCA is kept, which needs no ids.
        report = fit_rows(fitted, tensor_rows(rows, (ids,), like), None, None).report
        if settings.method in PAPER_METHODS:
            fitted.spectra = paper_metric(covariances(0), (), settings, like.dtype).spectra
        elif report.floor is not None:  # Otherwise a plain distance has won.
            shape = Shape(report.floor, report.negative_weight, report.unit_length)
            closed = ClosedForms(covariances, fitted.reductions, like)
            fitted.spectra = finish(closed.metric(shape, None, fitted.form)).spectra
    fitted.calibration, fitted.doubts = None, Doubts()  # They were of other covariances.
    return metric.adopt(fitted, x.shape[1], ["The closed form, from listed pairs."], rows=len(x))


def _linked(x: Tensor, positive: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct rows, and one id for all those that same-person pairs link."""
    rows, index = x.cpu().unique(dim=0, return_inverse=True)
    ends, ids = index.view(2, -1)[:, positive], torch.arange(len(rows))
    while (ids[ends[0]] != ids[ends[1]]).any():
        ids = ids.scatter_reduce(0, ends.flatten(), ids[ends].amin(0).repeat(2), "amin")
        ids = ids[ids]
    return rows, ids


def calibrate_on(metric: Mahalanobis, people: Sequence[Any], rate: float, anchor: Tensor) -> Any:
    check_rate(rate)
    frozen = metric.freeze()
    with _fitting_mode(anchor.device):
        fold = _other_people(people, anchor.new_empty((0, frozen.width)), False, "calibration")
        if (count := len((ids := fold.labels.ids).unique())) < recipe.LEAST_IDENTITIES:
            raise ValueError(f"expected calibration rows of three or more identities, got {count}")
        z, unseen = frozen.embed(fold.features), torch.ones(fold.held, dtype=torch.bool)
        searches = Rehearsal(fold.counted(z.distances(z)), ids, ids, unseen)
        impostors = metric(fold.features)[(ids[:, None] != ids).to(anchor.device)]
        strangers, offsets = independent_searches(ids), z.offsets is not None
        metric.calibration = calibrate([searches], impostors, rate, strangers, offsets)
    return metric


def _other_people(people: Any, like: Tensor, distributed: bool, role: str) -> Fold:
    if not isinstance(people, tuple | list) or not 2 <= len(people) <= 4:
        raise ValueError(f"expected {role}=(features, ids) or (features, ids, cameras)")
    rows = tensor_rows(people[0], people[1:], like, distributed, role)
    if (width := rows.like.shape[1]) != like.shape[1]:
        raise ValueError(f"{role} rows have {width} features, but training rows {like.shape[1]}")
    wanted = some_rows(rows.labels, recipe.VALIDATION_ROWS)
    return Fold.of_unseen(None, rows.take(wanted).to(like), rows.labels[wanted])
