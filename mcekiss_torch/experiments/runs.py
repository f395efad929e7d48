"""Training a model, and comparing methods that are fitted anew in every trial."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..core.devices import CPU, default_device, pick_device, release_memory
from ..core.files import PathLike
from ..core.progress import track
from ..data.dataset import ReIDData
from ..data.splits import (
    Split,
    check_copies,
    make_splits,
)
from ..descriptors import Descriptor, make_descriptor
from ..evaluation.doubts import Doubts
from ..evaluation.verdicts import check_rate
from ..fitting import MCEKISS
from ..fitting.baselines import PLAIN_FORMS, plain_metric
from ..metric import Mahalanobis
from ..reid.model import ReIDModel
from ..reid.source import Source
from . import review
from .estimate import describe
from .plan import Plan, as_data, start_results
from .results import Results
from .trial import embed_rows, held_out_strangers, run_trial

#: Options of `MCEKISS`, by the title of their row in the results.
Methods = Mapping[str, Mapping[str, Any]]


@default_device(CPU)
def train(
    data: ReIDData | PathLike, method: str = "mce", **options: Any
) -> tuple[ReIDModel, Results]:
    """Fit one model on the first split and score it on the test part. The options are `Plan`'s.

    With `train_ids="all"` the scores are closed-set, and the model is then refitted on everything.
    """
    plan = Plan(**{**options, "trials": 1})
    if not (data := as_data(data, plan.unlabelled)).people.any():
        return _train_unscored(data, method, plan)
    run = _Run(data, plan, _by_name([method]), final=True)
    data, source, results, (split,) = run.data, run.source, run.results, run.splits
    (metric,), rows, tested = run.fit(split.train), split.train, np.r_[split.query, split.gallery]
    (z,) = embed_rows(source, tested, [metric])
    trial = run_trial(source, split, metric, z, run.plan.rerank, run.plan.ap)
    results.methods[method.strip()], rates = [trial], trial.open_set
    refitted = plan.train_ids == "all"
    doubts = Doubts() if refitted else review.doubt_tested(source, metric, z, tested, rows)
    del z
    if refitted:
        (metric,) = run.fit(rows := np.flatnonzero(data.people))
        results.notes.append(f"The saved model was then refitted on all {len(rows):,} images.")
        rates = rates and rates | held_out_strangers(metric)
    doubts = Doubts.total([doubts, review.renumbered(metric.doubts, rows)])
    results.review = review.review(source, doubts, np.union1d(tested, rows))
    results.estimate = describe(rates, metric, data, split, refitted)
    return ReIDModel(run.descriptor, metric, data.ids[rows].tolist(), source.digests[rows]), results


def _train_unscored(data: ReIDData, method: str, plan: Plan) -> tuple[ReIDModel, Results]:
    """Fit on images that have no ids at all."""
    if not plan.unlabelled:
        raise ValueError(f"{data.source} has no image with an id: pass --unlabelled")
    if plan.splits is not None or plan.train_ids not in (None, "all"):
        raise ValueError(f"{data.source} has no ids, so it cannot be split by them")
    plan.say(data.summary())
    descriptor, rows = _descriptor(data, plan), np.arange(len(data))
    parts = descriptor.parts if descriptor else data.parts
    metric = MCEKISS(parts=parts, **plan.metric_options({"method": method}))
    split = Split(
        rows, rows[:0], rows[:0], "fitted without labels on every image; nothing is scored"
    )
    results = start_results(data, plan, descriptor, [split], [])
    source = Source(data, descriptor, rows, pick_device(plan.device), plan.distributed)
    source.fit([metric], rows, plan.false_accept_rate, unlabelled=True)
    results.estimate = ["With no ids, nothing can show how often the model is right."]
    return ReIDModel(descriptor, metric, (), source.digests), results


@default_device(CPU)
def compare(
    data: ReIDData | PathLike, methods: str | Sequence[str] | Methods | None = None, **options: Any
) -> Results:
    """Refit each method in every trial, on the same splits and features. The options are `Plan`'s.

    The default is `mce`, or `euclidean` for data without a training part. A mapping from titles to
    `MCEKISS`'s options compares settings too.
    """
    data = as_data(data)
    if methods is None:
        methods = "euclidean" if data.roles is not None and "train" not in data.roles else "mce"
    if not isinstance(methods, Mapping):
        methods = _by_name(methods.split(",") if isinstance(methods, str) else methods)
    run = _Run(data, Plan(**options), methods, final=False)
    for split in track(run.splits, "trials"):
        run.trial(split)
    return run.results


class _Run:
    """Checks everything that can be checked, reads the images, then runs trials."""

    def __init__(
        self, data: ReIDData | PathLike, plan: Plan, methods: Methods, final: bool
    ) -> None:
        self.data, self.plan = as_data(data), plan
        self.options = {title: plan.metric_options(own) for title, own in methods.items()}
        learns = any(o["method"] not in PLAIN_FORMS or o["pca"] for o in self.options.values())
        if plan.false_accept_rate is not None:
            check_rate(plan.false_accept_rate)
        device = pick_device(plan.device)
        plan.say(self.data.summary())
        self.splits = make_splits(
            self.data,
            plan.trials,
            train_ids=plan.train_ids,
            splits=plan.splits,
            gallery=plan.gallery,
            seed=plan.seed,
            training=final or learns,
        )
        self.descriptor = _descriptor(self.data, plan)
        self.parts = self.descriptor.parts if self.descriptor else self.data.parts
        self.results = start_results(self.data, plan, self.descriptor, self.splits, [])
        rows = np.unique(np.concatenate([np.r_[s.train, s.query, s.gallery] for s in self.splits]))
        self.source = Source(self.data, self.descriptor, rows, device, plan.distributed)
        for split in self.splits:
            check_copies(self.data, split, self.source.digests)
        if len(self.splits) > 1 or plan.train_ids == "all":
            self.source.keep_features(rows)

    def trial(self, split: Split) -> None:
        metrics = self.fit(split.train) if len(split.train) else self._unfitted(split)
        embedded = embed_rows(self.source, np.r_[split.query, split.gallery], metrics)
        for method, metric, z in zip(self.options, metrics, embedded, strict=True):
            trial = run_trial(self.source, split, metric, z, self.plan.rerank, self.plan.ap)
            self.results.methods.setdefault(method, []).append(trial)

    def _unfitted(self, split: Split) -> Sequence[Mahalanobis]:
        """The plain distances. They take only an origin and a scale from rows, which rank alike."""
        row, device = self.source.features(split.gallery[:1]), self.source.device
        return [
            plain_metric(o["method"], row, device, o["form"], self.parts)
            for o in self.options.values()
        ]

    def fit(self, rows: np.ndarray) -> Sequence[MCEKISS]:
        metrics = [MCEKISS(parts=self.parts, **options) for options in self.options.values()]
        self.source.fit(metrics, rows, self.plan.false_accept_rate, self.plan.unlabelled)
        release_memory()
        return metrics


def _by_name(methods: Sequence[str]) -> Methods:
    return {method.strip(): {"method": method.strip()} for method in methods}


def _descriptor(data: ReIDData, plan: Plan) -> Descriptor | None:
    if data.features is None:
        return make_descriptor("default" if plan.features is None else plan.features, plan.size)
    if plan.features is not None or plan.size is not None:
        raise ValueError(
            f"{data.source} already holds features, so features and size cannot be set"
        )
    return None
