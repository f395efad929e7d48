"""Searches with known answers, to calibrate verdicts on and to check the labels by."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ..core.devices import release_memory
from ..evaluation.calibration import Rehearsal, calibrate, independent_searches
from ..evaluation.doubts import Doubts
from ..metric import Mahalanobis
from ..metric.cohort import Offsets
from . import recipe
from .folds import Fold, Survey
from .offsets import Search


def rehearse(
    metric: Mahalanobis, rate: float | None, survey: Survey, metrics: Iterable[Mahalanobis]
) -> Mahalanobis:
    """Give the metric its `calibration` and `doubts`, from the folds' own `metrics`."""
    if rate is None or not survey.holds_out:
        return metric
    rehearsals: list[Rehearsal] = []
    doubts, impostors, strangers = [], [], 0.0
    for own, fold in zip(metrics, survey.folds(trained=recipe.KNOWN_ROWS), strict=False):
        release_memory()
        search = Search.of(fold, own, own.cohort)
        scores = search.distances if own.cohort is None else search.scores(own.cohort.weights)
        (scale, shift), ids = _rescaling(fold, own, metric), fold.labels.ids[: fold.held]
        rehearsals += _galleries(fold, fold.counted(scale * scores + shift))
        among = search.distances[: fold.held, : fold.held].cpu()
        impostors.append(scale * among[ids[:, None] != ids] + shift)
        strangers += independent_searches(ids)
        if fold.out is not None:
            labels = fold.labels
            doubts.append(Doubts.of(scores[: fold.held], labels.ids, labels.groups, fold.rows))
    metric.calibration = calibrate(
        rehearsals, torch.cat(impostors), rate, strangers, metric.cohort is not None
    )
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


def _rescaling(fold: Fold, own: Mahalanobis, final: Mahalanobis) -> tuple[float, float]:
    """The scale and the shift from a fold's distances to the final metric's, on rows both know."""
    if (cohort := own.cohort) is not None:
        embedded = own.embed(cohort.rows), final.embed(cohort.rows, narrow=True)
        before, after = (float(Offsets(cohort, z).usual[0]) for z in embedded)
        return 1.0, after - before
    rows = torch.arange(fold.queries, len(fold.labels))
    rows = rows[:: 1 + len(rows) // recipe.SCALE_ROWS]
    different = fold.labels[rows].masks()[1].to(fold.features.device)
    before, after = (float(m(fold.features[rows])[different].abs().sum()) for m in (own, final))
    return after / before if before > 0 else 1.0, 0.0
