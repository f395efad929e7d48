"""Scoring a model that is already fitted."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..core.devices import CPU, default_device
from ..core.files import PathLike
from ..core.labels import name_some
from ..data.dataset import ReIDData
from ..data.splits import (
    TESTED,
    check_copies,
    check_split,
    is_closed,
    make_splits,
    split_by_identity,
)
from ..reid.model import ReIDModel
from ..reid.source import Source
from .plan import METRIC_OPTIONS, Plan, as_data, start_results
from .results import Results
from .trial import embed_rows, run_trial


@default_device(CPU)
def score(
    model: ReIDModel, data: ReIDData | PathLike, *, known_ids: bool = False, **options: Any
) -> Results:
    """Score a fitted model, leaving out every identity and image that it was trained on.

    With `known_ids`, new images of identities with a training identity's name do count.
    """
    data, plan = as_data(data), Plan(**options)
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
    results = start_results(data, plan, descriptor, splits, notes)
    for split in splits:
        (z,) = embed_rows(source, np.r_[split.query, split.gallery], [model.metric])
        trial = run_trial(source, split, model.metric, z, plan.rerank, plan.ap)
        results.methods.setdefault(model.metric.settings.method, []).append(trial)
    return results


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
