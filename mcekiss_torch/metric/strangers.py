"""Held-out identities as strangers, to calibrate a threshold on."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..core.embedding import Embedding
from ..evaluation.thresholds import Calibration, Strangers, calibrate
from .folds import MAX_HELD_OUT, Fold, sample_rows

#: Embeds the given rows under one fitted metric.
Embedder = Callable[[Tensor], Embedding]


def calibrate_folds(
    folds: Sequence[Fold],
    embedders: Sequence[Embedder],
    refit: Callable[[Fold], Embedder] | None,
    generator: torch.Generator,
    rate: float,
) -> Calibration | None:
    """Calibrate on each fold's metric; None without folds.

    A metric from more identities keeps strangers further off than a fold's does. `refit` fits the
    closed form to a fold, so that this trend can be measured and continued to all the identities.
    """
    if not embedders:
        return None
    pairs = list(zip(folds, embedders, strict=False))
    gain, shift = (1.0, 0.0) if refit is None or len(folds) < 3 else _trend(folds, refit)
    measured = [_strangers(*pair, gain, shift, generator) for pair in pairs]
    result = calibrate((kinds[0] for kinds in measured), rate)
    if len(measured[0]) == 1:
        return result
    return replace(result, cross_camera=calibrate((kinds[1] for kinds in measured), rate))


def _strangers(
    fold: Fold, embed: Embedder, gain: float, shift: float, generator: torch.Generator
) -> list[Strangers]:
    """Searches among all cameras and, if there are just two, from one to the other."""
    rows = sample_rows(fold.train_labels, 4 * MAX_HELD_OUT, generator)
    held, known = embed(fold.held), embed(fold.train[rows])
    labels, known_labels = fold.held_labels, fold.train_labels[rows]
    among, towards = gain * held.distances(held) + shift, held.distances(known)
    return [
        Strangers(
            labels.ids,
            among.masked_fill(~rule.masks()[1], torch.inf),
            known_labels.ids,
            towards.masked_fill(~rule.masks(known_labels)[1], torch.inf),
        )
        for rule in [replace(labels, across=False), labels][: 1 + labels.across]
    ]


def _trend(folds: Sequence[Fold], refit: Callable[[Fold], Embedder]) -> tuple[float, float]:
    """The linear map that takes a fold's distances between strangers to the full fit's.

    The same strangers are measured with one fold and with two folds left out of the fit. Their
    median and their near tail are continued in the logarithm of the number of identities.
    """
    found: list[list[Tensor]] = [[], []]
    for fold, other in zip(folds, [*folds[1:], folds[0]], strict=True):
        kept = ~torch.isin(fold.train_labels.ids, other.held_labels.ids)
        smaller = Fold(fold.train[kept], fold.train_labels[kept], fold.held, fold.held_labels)
        for distances, training in zip(found, (fold, smaller), strict=True):
            held = refit(training)(fold.held)
            distances.append(held.distances(held)[fold.masks[1]].cpu())
    pooled = [torch.cat(distances) for distances in found]
    count = len(pooled[0])
    ranks = [min(max(count // 400, 20), count // 4 + 1), count // 2 + 1]
    (near, middle), (near_before, middle_before) = (
        [float(distances.kthvalue(rank).values) for rank in ranks] for distances in pooled
    )
    n = len(folds)
    onward = math.log(n / (n - 1)) / math.log((n - 1) / (n - 2))
    near_step, middle_step = onward * (near - near_before), onward * (middle - middle_before)
    gain = 1 + (middle_step - near_step) / (middle - near) if middle > near else 1.0
    gain = min(max(gain, 0.5), 2.0)
    return gain, near + near_step - gain * near
