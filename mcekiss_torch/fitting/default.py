"""The default fit, `mce`, and `smoothed`, which is the same without the gradient steps."""

import itertools
import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.parts import Part
from ..core.processes import on_first
from ..metric import MCEKISS, FitReport, Spectra
from . import recipe
from .baselines import PLAIN_FORMS, plain_metric
from .candidate import Candidate
from .folds import Survey
from .marks import Marks, improves, marks_alone
from .offsets import Search
from .pca import wide_reductions
from .rehearsal import rehearse
from .task import Task


def fit_default(task: Task, parts: Sequence[Part]) -> MCEKISS:
    survey, form, once = task.sample(), task.settings.form, task.rows.once
    plain = {name: plain_metric(name, survey.features, survey.device, form) for name in PLAIN_FORMS}
    rival, marks, held_out = on_first(lambda: _judge_plain(plain, survey), task.rows.distributed)
    reductions: Any = once(lambda: wide_reductions(task, survey, parts))
    survey = survey.reduced(reductions)  # This frees the raw rows before the long pass.
    survey = task.survey(survey, reductions, balanced=True)

    def learn() -> MCEKISS:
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

    metric = once(learn)
    if getattr(metric.report, f"{rival}_won"):
        return rehearse(metric, task.rate, task.sample(), itertools.repeat(plain[rival]))
    metric.reductions = reductions
    return metric


def _judge_plain(plain: dict[str, MCEKISS], sample: Survey) -> tuple[str, Marks, dict[str, float]]:
    """The better plain distance, its marks, and each one's mAP among held-out identities."""
    found: dict[str, list[Tensor]] = {name: [] for name in plain}
    pooled = sample.validation or sample.pooled(recipe.POOLED_ROWS)
    for fold in itertools.chain(sample.folds(), [pooled]):
        for name, metric in plain.items():
            found[name].append(marks_alone([fold], [metric]))
    cosine, euclidean = torch.cat(found["cosine"]), torch.cat(found["euclidean"])
    # The length of a wide row is mostly noise, and of a narrow one mostly not.
    wide = sample.features.shape[1] >= recipe.WIDE_BLOCK
    better = not improves(euclidean, cosine) if wide else improves(cosine, euclidean, errors=0)
    rival = "cosine" if better else "euclidean"
    # Raw rows are wide, so only one fold of them is held at a time.
    each = [Marks.of([Search.of(fold, plain[rival], None)]) for fold in sample.folds()]
    marks = Marks(*(torch.cat(column) for column in zip(*each, strict=True)))
    return rival, marks, {name: float(torch.cat(own[:-1]).mean()) for name, own in found.items()}


def _as_winner(plain: MCEKISS, name: str, candidate: Candidate) -> MCEKISS:
    """The plain distance with a report, and with parameters that can be trained further."""
    held_out, width = candidate.report.held_out, plain.reductions[0].width
    note = (
        f"Plain {name} wins: its held-out mAP is {held_out[name]:.1%}, and the learned metric's "
        f"{candidate.marks.alone.mean():.1%} is no gain that can be trusted."
    )
    logging.getLogger("mcekiss_torch").warning(note)
    rank = width if width <= recipe.MOST_RANK else recipe.PLAIN_RANK
    metric = MCEKISS.of([Spectra.isotropic(next(plain.parameters()), width, rank)], plain.form)
    metric.reductions = plain.reductions
    metric.report = FitReport("", plain.form, ranks=[width], held_out=held_out, notes=[note])
    setattr(metric.report, f"{name}_won", True)
    return metric
