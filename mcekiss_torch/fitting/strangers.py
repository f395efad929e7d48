"""Held-out identities as strangers, to calibrate a threshold on."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..evaluation.thresholds import Calibration, Strangers, calibrate
from ..metric import MCEKISS
from . import recipe
from .folds import Fold, Out, Survey, some_rows

#: Fits a metric without the given lots.
Learner = Callable[[Out], MCEKISS]
#: A gain and a shift.
Line = tuple[float, float]


def calibrate_folds(
    survey: Survey, rate: float | None, learn: Learner, metrics: Sequence[MCEKISS] = ()
) -> Calibration | None:
    """Calibrate on the first folds' `metrics`, or else on every fold with what `learn` gives."""
    few = len(survey.labels.paired_identities()) < recipe.LEAST_THRESHOLD_IDENTITIES
    if rate is None or (few and survey.validation is None):
        return None
    refits = survey.statistics and not survey.validation
    line = _trend(survey, learn) if refits else (1.0, 0.0)
    measured = [
        _strangers(survey, fold, metrics[i] if metrics else learn(fold.out), line)
        for i, fold in enumerate(itertools.islice(survey.folds(), len(metrics) or None))
    ]
    anywhere, *across = (calibrate(kind, rate) for kind in zip(*measured, strict=True))
    return replace(anywhere, cross_camera=across[0] if across else None)


def _strangers(survey: Survey, fold: Fold, metric: MCEKISS, line: Line) -> list[Strangers]:
    """Searches among all cameras and, if there are just two, from one to the other."""
    rows = survey.training_rows(fold.out)
    rows = rows[some_rows(survey.labels[rows], recipe.KNOWN_ROWS, seed=0)]
    labels, known, held = fold.labels, survey.labels[rows], metric.embed(fold.features)
    among = line[0] * held.distances(held).cpu() + line[1]
    blocks = (metric.embed(survey.features[block]) for block in rows.split(recipe.CHUNK_ROWS // 4))
    towards = torch.cat([held.distances(block).cpu() for block in blocks], 1)
    return [
        Strangers(
            labels.ids,
            among.masked_fill(~rule.masks()[1], torch.inf),
            known.ids,
            towards.masked_fill(~rule.masks(known)[1], torch.inf),
        )
        for rule in [replace(labels, across=False), labels][: 1 + labels.across]
    ]


def _trend(survey: Survey, learn: Learner) -> Line:
    """The linear map that takes a fold's distances between strangers to the full fit's.

    The same strangers are measured with one lot and with two lots left out of the fit. Their
    median and their near tail are continued in the logarithm of the number of identities.
    """
    found: list[list[Tensor]] = [[], []]
    n = len(survey.lots.unique())
    for lot, fold in enumerate(survey.folds()):
        for distances, out in zip(found, ((lot,), (lot, (lot + 1) % n)), strict=True):
            distances.append(learn(out)(fold.features)[fold.masks[1]].cpu())
    pooled = [torch.cat(distances) for distances in found]
    count = len(pooled[0])
    ranks = [
        min(max(int(count * recipe.NEAR_SHARE), recipe.LEAST_NEAR), count // 4 + 1),
        count // 2 + 1,
    ]
    (near, middle), (near_before, middle_before) = (
        [float(distances.kthvalue(rank).values) for rank in ranks] for distances in pooled
    )
    onward = math.log(n / (n - 1)) / math.log((n - 1) / (n - 2))
    near_step, middle_step = onward * (near - near_before), onward * (middle - middle_before)
    gain = 1 + (middle_step - near_step) / (middle - near) if middle > near else 1.0
    gain = min(max(gain, 0.5), 2.0)
    return gain, near + near_step - gain * near
