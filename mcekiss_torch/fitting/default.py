"""The default fit, `mce`, and `smoothed`, which is the same without the gradient steps."""

import itertools
import logging
from collections.abc import Sequence
from typing import Any

import torch

from ..core.parts import Part
from ..core.processes import on_first
from ..core.tensors import cat
from ..metric import FitReport, Mahalanobis, Spectra
from . import recipe
from .baselines import PLAIN_FORMS, plain_metric
from .candidate import Candidate
from .folds import Survey
from .marks import Marks, improves
from .narrowing import for_galleries, narrow
from .offsets import Search
from .pca import wide_reductions
from .rehearsal import rehearse
from .task import Task


def fit_default(task: Task, parts: Sequence[Part]) -> Mahalanobis:
    survey, form, once = task.sample(), task.settings.form, task.rows.once
    plain = {
        name: plain_metric(name, survey.features, survey.device, form, parts)
        for name in PLAIN_FORMS
    }
    rival, marks, held_out = on_first(lambda: _judge_plain(plain, survey), task.rows.distributed)
    reductions: Any = once(lambda: wide_reductions(task, survey, parts))
    survey = survey.reduced(reductions)  # This frees the raw rows before the long pass.
    survey = task.survey(survey, reductions, balanced=True)

    def learn() -> Mahalanobis:
        """Each stage keeps its result only if held-out identities gain by it."""
        candidate = Candidate(task, survey, reductions)
        candidate.report.held_out |= held_out
        candidate.choose_smoothing(marks)
        if task.settings.method == "mce" and task.settings.steps != 0:
            candidate.train_eigenvalues()
            candidate.train_eigenvectors()
        candidate.choose_form()
        if candidate.beats(marks):
            return candidate.final()
        return _as_winner(plain[rival], rival, candidate)

    metric = once(lambda: for_galleries(learn(), survey))
    if getattr(metric.report, f"{rival}_won"):
        survey = task.sample()
        metric.frame = narrow(plain[rival], survey, None, task.settings.dims).frame
        return rehearse(metric, task.rate, survey, itertools.repeat(plain[rival]))
    metric.reductions = reductions
    return metric


def _judge_plain(
    plain: dict[str, Mahalanobis], sample: Survey
) -> tuple[str, Marks, dict[str, float]]:
    """The better plain distance, its marks, and each one's mAP among held-out identities."""
    found: dict[str, list[Marks]] = {name: [] for name in plain}
    pooled = sample.validation or sample.pooled(recipe.POOLED_ROWS)
    no_offsets = torch.zeros(len(recipe.START_OFFSETS))
    # Raw rows are wide, so only one fold of them is held at a time.
    for fold in itertools.chain(sample.folds(), [pooled]):
        for name, metric in plain.items():
            found[name].append(Marks.of([Search.of(fold, metric)], no_offsets))
    cosine, euclidean = (torch.cat([marks.alone for marks in own]) for own in found.values())
    # The length of a wide row is mostly noise, and of a narrow one mostly not.
    wide = plain["cosine"].reductions[0].width >= recipe.WIDE_BLOCK
    better = (
        improves(euclidean, cosine, recipe.SLIGHT_EVIDENCE)
        if wide
        else not improves(cosine, euclidean, 0)
    )
    rival, total = (
        "euclidean" if better else "cosine",
        {k: cat(own[:-1]) for k, own in found.items()},
    )
    return rival, total[rival], {name: float(own.alone.mean()) for name, own in total.items()}


def _as_winner(plain: Mahalanobis, name: str, candidate: Candidate) -> Mahalanobis:
    """The plain distance with a report, and with parameters that can be trained further."""
    held_out, width = candidate.report.held_out, plain.reductions[0].width
    note = (
        f"Plain {name} wins: its held-out mAP is {held_out[name]:.1%}, and the learned metric's "
        f"{candidate.marks.alone.mean():.1%} is no gain that can be trusted."
    )
    logging.getLogger("mcekiss_torch").warning(note)
    rank = width if width <= recipe.MOST_RANK else recipe.PLAIN_RANK
    metric = Mahalanobis.of([Spectra.isotropic(next(plain.parameters()), width, rank)], plain.form)
    metric.reductions, metric.width = plain.reductions, plain.width
    metric.report = FitReport("", plain.form, ranks=[width], held_out=held_out, notes=[note])
    setattr(metric.report, f"{name}_won", True)
    return metric
