"""Searches with known answers, to calibrate verdicts on and to check the labels by."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ..core.devices import release_memory
from ..evaluation.calibration import Rehearsal, calibrate, independent_searches
from ..evaluation.doubts import Doubts
from ..metric import MCEKISS
from ..metric.cohort import Offsets
from . import recipe
from .folds import Fold, Survey
from .offsets import Search


def rehearse(
    metric: MCEKISS, rate: float | None, survey: Survey, metrics: Iterable[MCEKISS]
) -> MCEKISS:
    """Give the metric its `calibration` and `doubts`, from the folds' own `metrics`."""
    if rate is None or not survey.holds_out:
        return metric
    rehearsals: list[Rehearsal] = []
    doubts, strangers = [], 0.0
    for own, fold in zip(metrics, survey.folds(trained=recipe.KNOWN_ROWS), strict=False):
        release_memory()
        search = Search.of(fold, own, own.cohort)
        scores = search.distances if own.cohort is None else search.scores(own.cohort.weights)
        rehearsals += _galleries(fold, fold.counted(_rescaled(scores, fold, own, metric)))
        strangers += independent_searches(fold.labels.ids[: fold.held])
        if fold.out is not None:
            labels = fold.labels
            doubts.append(Doubts.of(scores[: fold.held], labels.ids, labels.groups, fold.rows))
    metric.calibration = calibrate(rehearsals, rate, strangers, metric.cohort is not None)
    metric.doubts = Doubts.total(doubts)
    return metric


def _galleries(fold: Fold, scores: Tensor) -> Iterator[Rehearsal]:
    """The mixed gallery, and those of training rows alone and of held-out identities alone."""
    ids, held, queries = fold.labels.ids, fold.held, fold.queries
    unseen = torch.arange(queries) < held
    yield Rehearsal(scores, ids[:queries], ids, unseen)
    if queries < len(ids):
        yield Rehearsal(scores[:, queries:], ids[:queries], ids[queries:], unseen, trained=1)
        yield Rehearsal(scores[:held, :held], ids[:held], ids[:held], unseen[:held], trained=0)


def _rescaled(scores: Tensor, fold: Fold, own: MCEKISS, final: MCEKISS) -> Tensor:
    """A fold's scores as the final metric would give them, which has learned from more people."""
    if usual := [Offsets(c, m.embed(c.rows)).usual[0] for m in (own, final) if (c := m.cohort)]:
        return scores + (usual[1] - usual[0])
    rows = torch.arange(fold.queries, len(fold.labels))
    rows = rows[:: 1 + len(rows) // recipe.SCALE_ROWS]
    different = fold.labels[rows].masks()[1].to(scores.device)
    if not different.any():
        return scores
    before, after = (m(fold.features[rows])[different].abs().mean() for m in (own, final))
    return scores * (after / before) if before > 0 else scores
