"""The default fit, `mce`, and `smoothed`, which is the same without the gradient steps."""

import logging
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..core.parts import Part
from ..core.processes import on_first
from ..metric import MCEKISS, FitReport, Spectra
from . import recipe
from .candidate import Candidate
from .pca import wide_reductions
from .plain import PLAIN_FORMS, judge_plain, plain_metric
from .strangers import calibrate_folds
from .task import Task


def fit_default(task: Task, parts: Sequence[Part]) -> MCEKISS:
    plain, rival, scores, reductions = _first_pass(task, parts)
    survey = task.survey(reductions, balanced=True)

    def learn() -> MCEKISS:
        """Each stage keeps its result only if held-out identities gain by it."""
        candidate = Candidate(task, survey, reductions)
        candidate.report.held_out |= {name: float(s.mean()) for name, s in scores.items()}
        candidate.choose_smoothing()
        if task.settings.method == "mce" and task.settings.steps != 0:
            candidate.train_eigenvalues()
            candidate.train_eigenvectors()
        candidate.choose_form()
        if candidate.beats(scores[rival]):
            return candidate.final()
        return _as_winner(plain, rival, candidate)

    metric = task.rows.once(learn)
    if not getattr(metric.report, f"{rival}_won"):
        metric.reductions = reductions
    elif task.rate is not None:
        metric.calibration = calibrate_folds(task.sample(), task.rate, lambda _: plain, trend=False)
    return metric


def _first_pass(task: Task, parts: Sequence[Part]) -> tuple[MCEKISS, str, dict[str, Tensor], Any]:
    """From a raw sample: the better plain distance, its name, both scores, and the reductions."""
    sample, form = task.sample(), task.settings.form
    plain = {name: plain_metric(name, sample.features, sample.device, form) for name in PLAIN_FORMS}
    name, scores = on_first(lambda: judge_plain(plain, sample), task.rows.distributed)
    return plain[name], name, scores, task.rows.once(lambda: wide_reductions(task, sample, parts))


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
