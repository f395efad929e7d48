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
from .folds import Survey, improves
from .pca import wide_reductions
from .strangers import calibrate_folds
from .task import Task


def fit_default(task: Task, parts: Sequence[Part]) -> MCEKISS:
    survey, form, once = task.sample(), task.settings.form, task.rows.once
    plain = {name: plain_metric(name, survey.features, survey.device, form) for name in PLAIN_FORMS}
    rival, scores = on_first(lambda: _judge_plain(plain, survey), task.rows.distributed)
    reductions: Any = once(lambda: wide_reductions(task, survey, parts))
    survey = survey.reduced(reductions)  # This frees the raw rows before the long pass.
    survey = task.survey(survey, reductions, balanced=True)

    def learn() -> MCEKISS:
        """Each stage keeps its result only if held-out identities gain by it."""
        candidate = Candidate(task, survey, reductions)
        candidate.report.held_out |= {name: float(s.mean()) for name, s in scores.items()}
        candidate.choose_smoothing(scores[rival])
        if task.settings.method == "mce" and task.settings.steps != 0:
            candidate.train_eigenvalues()
            candidate.train_eigenvectors()
        candidate.choose_form()
        if candidate.beats(scores[rival]):
            return candidate.final()
        return _as_winner(plain[rival], rival, candidate)

    metric = once(learn)
    if not getattr(metric.report, f"{rival}_won"):
        metric.reductions = reductions
    elif task.rate is not None:
        metric.calibration = calibrate_folds(task.sample(), task.rate, lambda _: plain[rival])
    return metric


def _judge_plain(plain: dict[str, MCEKISS], sample: Survey) -> tuple[str, dict[str, Tensor]]:
    """The better plain distance, and each one's mean AP per held-out identity."""
    pooled = sample.fold((), torch.arange(len(sample.labels)), recipe.POOLED_ROWS)
    folds = itertools.chain(sample.folds(), [sample.validation or pooled])
    cosine, euclidean = zip(*([f.precision(m) for m in plain.values()] for f in folds), strict=True)
    # The length of a wide row is mostly noise, and of a narrow one mostly not.
    if sample.features.shape[1] >= recipe.WIDE_BLOCK:
        better = not improves(torch.cat(euclidean), torch.cat(cosine))
    else:
        better = improves(torch.cat(cosine), torch.cat(euclidean), errors=0)
    scores = {"cosine": torch.cat(cosine[:-1]), "euclidean": torch.cat(euclidean[:-1])}
    return "cosine" if better else "euclidean", scores


def _as_winner(plain: MCEKISS, name: str, candidate: Candidate) -> MCEKISS:
    """The plain distance with a report, and with parameters that can be trained further."""
    held_out, width = candidate.report.held_out, plain.reductions[0].width
    note = (
        f"Plain {name} wins: its held-out mAP is {held_out[name]:.1%}, and the learned metric's "
        f"{candidate.scores.mean():.1%} is no gain that can be trusted."
    )
    logging.getLogger("mcekiss_torch").warning(note)
    rank = width if width <= recipe.MOST_RANK else recipe.PLAIN_RANK
    metric = MCEKISS.of([Spectra.isotropic(next(plain.parameters()), width, rank)], plain.form)
    metric.reductions = plain.reductions
    metric.report = FitReport("", plain.form, ranks=[width], held_out=held_out, notes=[note])
    setattr(metric.report, f"{name}_won", True)
    return metric
