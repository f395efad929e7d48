"""Training, scoring and comparing methods: what the commands do, from Python."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from ..core.devices import CPU, Device, default_device, pick_device, release_memory
from ..core.files import PathLike
from ..core.labels import name_some
from ..core.names import DEFAULT_FALSE_ACCEPT_RATE
from ..core.progress import track
from ..data.dataset import ReIDData
from ..data.loading import load_data
from ..data.splits import (
    TESTED,
    Split,
    TrainIds,
    check_copies,
    check_split,
    is_closed,
    make_splits,
    split_by_identity,
)
from ..descriptors import Descriptor, Features, make_descriptor
from ..descriptors.saved import networks_of
from ..evaluation.doubts import Doubts
from ..evaluation.scores import AveragePrecision
from ..evaluation.verdicts import check_rate
from ..fitting import MCEKISS
from ..fitting.baselines import PLAIN_FORMS, plain_metric
from ..metric import Mahalanobis, Settings
from ..reid.model import ReIDModel
from ..reid.source import Source
from . import review
from .estimate import describe
from .results import Results
from .trial import embed_rows, held_out_strangers, run_trial

METRIC_OPTIONS = ("form", "pca", "rank", "xi", "steps", "lr", "negatives", "dims")
#: Options of `MCEKISS`, by the title of their row in the results.
Methods = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class Plan:
    """The options of `train`, `compare` and `score`, named as on the command line.

    `say` receives what was found and decided, before the long work.
    """

    features: Features | None = None
    size: Sequence[int] | None = None
    trials: int | None = None
    train_ids: TrainIds = None
    splits: PathLike | None = None
    gallery: str | None = None
    rerank: bool = False
    ap: AveragePrecision = "plain"
    false_accept_rate: float | None = DEFAULT_FALSE_ACCEPT_RATE
    seed: int = 0
    device: Device = None
    distributed: bool = False
    form: str = "auto"
    pca: int | None = None
    rank: int | None = None
    xi: float | None = None
    steps: int | None = None
    lr: float | None = None
    negatives: int | str | None = None
    dims: int | None = None
    unlabelled: bool = False
    say: Callable[[str], object] = len

    def metric_options(self, own: Mapping[str, Any]) -> dict[str, Any]:
        shared = {name: getattr(self, name) for name in (*METRIC_OPTIONS, "seed")}
        return asdict(Settings(**{**shared, **own}))


@default_device(CPU)
def train(
    data: ReIDData | PathLike, method: str = "mce", **options: Any
) -> tuple[ReIDModel, Results]:
    """Fit one model on the first split and score it on the test part. The options are `Plan`'s.

    With `train_ids="all"` the scores are closed-set, and the model is then refitted on everything.
    """
    plan = Plan(**{**options, "trials": 1})
    if not (data := _loaded(data, plan.unlabelled)).people.any():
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
    results = _start(data, plan, descriptor, [split], [])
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
    data = _loaded(data)
    if methods is None:
        methods = "euclidean" if data.roles is not None and "train" not in data.roles else "mce"
    if not isinstance(methods, Mapping):
        methods = _by_name(methods.split(",") if isinstance(methods, str) else methods)
    run = _Run(data, Plan(**options), methods, final=False)
    for split in track(run.splits, "trials"):
        run.trial(split)
    return run.results


@default_device(CPU)
def score(
    model: ReIDModel, data: ReIDData | PathLike, *, known_ids: bool = False, **options: Any
) -> Results:
    """Score a fitted model, leaving out every identity and image that it was trained on.

    With `known_ids`, new images of identities with a training identity's name do count.
    """
    data, plan = _loaded(data), Plan(**options)
    settled = ("features", "size", "train_ids", "false_accept_rate", "unlabelled", *METRIC_OPTIONS)
    fixed = [name for name in settled if getattr(plan, name) != getattr(Plan(), name)]
    if fixed:
        raise ValueError(f"a saved model is already fitted, so {name_some(fixed)} cannot be set")
    plan.say(data.summary())
    if plan.device is not None:
        model.to(plan.device)
    descriptor = None if data.features is not None else model.image_descriptor()
    own = data.has_role(*TESTED)
    # In a closed set without a gallery of its own, the training photos are the gallery.
    enrolled = (
        known_ids
        and plan.splits is None
        and is_closed(data)
        and not data.has_role("gallery", "both").any()
    )
    tested = own if own.any() and not enrolled else ~data.junk
    rows = np.flatnonzero(~data.junk if plan.splits else tested)
    source = Source(data, descriptor, rows, model.device, plan.distributed)
    allowed, notes = _unseen(model, source, rows, known_ids)
    sides = [data.ids[rows]] * (plan.trials or 1)
    if plan.splits is not None:
        listed = make_splits(data, plan.trials or 1, splits=plan.splits, gallery=plan.gallery)
        sides = [data.ids[np.union1d(split.query, split.gallery)] for split in listed]
    splits = []
    for number, ids in enumerate(sides):
        if enrolled:
            (split,) = make_splits(data, training=False)
            split = replace(split, train=split.train[:0], query=split.query[allowed[split.query]])
        else:
            chosen = allowed & (tested | (plan.splits is not None))
            split = split_by_identity(data, [], ids, plan.gallery, (plan.seed, number), chosen)
        check_split(data, split, training=False)
        check_copies(data, split, source.digests)
        scope = (
            "closed-set, with identities it was trained on"
            if known_ids
            else "on identities it never saw"
        )
        splits.append(replace(split, protocol=f"a saved model, {scope}; {split.protocol}"))
    results = _start(data, plan, descriptor, splits, notes)
    for split in splits:
        (z,) = embed_rows(source, np.r_[split.query, split.gallery], [model.metric])
        trial = run_trial(source, split, model.metric, z, plan.rerank, plan.ap)
        results.methods.setdefault(model.metric.settings.method, []).append(trial)
    return results


class _Run:
    """Checks everything that can be checked, reads the images, then runs trials."""

    def __init__(
        self, data: ReIDData | PathLike, plan: Plan, methods: Methods, final: bool
    ) -> None:
        self.data, self.plan = _loaded(data), plan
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
        self.results = _start(self.data, plan, self.descriptor, self.splits, [])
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


def _loaded(data: ReIDData | PathLike, unlabelled: bool = False) -> ReIDData:
    return data if isinstance(data, ReIDData) else load_data(data, unlabelled=unlabelled)


def _descriptor(data: ReIDData, plan: Plan) -> Descriptor | None:
    if data.features is None:
        return make_descriptor("default" if plan.features is None else plan.features, plan.size)
    if plan.features is not None or plan.size is not None:
        raise ValueError(
            f"{data.source} already holds features, so features and size cannot be set"
        )
    return None


def _start(
    data: ReIDData,
    plan: Plan,
    descriptor: Descriptor | None,
    splits: Sequence[Split],
    notes: list[str],
) -> Results:
    """Announce the split, and open the results."""
    if descriptor is not None:
        notes = [*notes, *(network.summary() for network in networks_of(descriptor))]
    notes = [*notes, *[f"Split: {splits[0].summary(data)}."] * (len(splits[0].query) > 0)]
    plan.say("\n".join(notes))
    settings = {
        name: value for name, value in vars(plan).items() if name not in ("say", "distributed")
    }
    settings |= {
        "data": data.source,
        "features": descriptor and descriptor.name,
        "size": descriptor and list(descriptor.size),
        "trials": len(splits),
        "splits": plan.splits and str(plan.splits),
        "device": str(pick_device(plan.device)),
        "synthetic": data.source == "demo",
    }
    protocol = splits[0].protocol + "; re-ranked" * plan.rerank
    protocol += "; ids used for scoring only" * (plan.unlabelled and len(splits[0].query) > 0)
    if settings["synthetic"]:
        protocol = f"synthetic people; {protocol}"
    counts = data.counts() | splits[0].counts(data)
    return Results(settings, counts, protocol, [*data.summary().splitlines(), *notes])


def _unseen(
    model: ReIDModel, source: Source, rows: np.ndarray, known_ids: bool
) -> tuple[np.ndarray, list[str]]:
    """Which rows may be scored, and a note of what may not."""
    data = source.data
    considered = np.isin(np.arange(len(data)), rows)
    seen = considered & np.isin(source.digests, model.train_digests)
    if not known_ids:
        # A file with numeric ids has lost the zeros of an id such as 007.
        names = np.char.lstrip(np.array([*model.train_ids, *data.ids[seen]], dtype=str), "0")
        seen |= considered & data.people & np.isin(np.char.lstrip(data.ids, "0"), names)
    if not (considered & data.people & ~seen).any():
        raise ValueError(
            f"the model was trained on every {'image' if known_ids else 'identity'} in "
            f"{data.source}, so nothing is left to score."
            + " If these are new photos, or other people under the same ids, pass --known-ids"
            * (not known_ids)
        )
    note = (
        f"Left out {int(seen.sum()):,} images of {len(np.unique(data.ids[seen])):,} identities "
        "that the model was trained on."
    )
    return ~seen, [note] * bool(seen.any())
