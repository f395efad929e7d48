"""Which rows train, query and make up the gallery."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from ..core.files import PathLike
from ..core.labels import Labels, as_text, name_some
from ..core.names import GALLERY_RULES
from .dataset import ReIDData

TrainIds = int | Literal["all"] | None
TESTED = ("test", "query", "gallery", "both")
REPLACED = "; this replaces the data's own split"
#: A split is closed-set if at least this share of its test identities train. Fewer are a leak.
CLOSED_SHARE = 0.5


@dataclass(frozen=True, eq=False)
class Split:
    """Row numbers. Training and test share no identity, unless the split is `closed_set`."""

    train: np.ndarray
    query: np.ndarray
    gallery: np.ndarray
    protocol: str
    closed_set: bool = False

    def counts(self, data: ReIDData) -> dict[str, int]:
        test = np.union1d(self.query, self.gallery)
        named = test[data.people[test]]
        return {
            "train_identities": len(np.unique(data.ids[self.train])),
            "train_images": len(self.train),
            "test_identities": len(np.unique(data.ids[named])),
            "query_images": len(self.query),
            "gallery_images": len(self.gallery),
        }

    def summary(self, data: ReIDData) -> str:
        n = self.counts(data)
        train = f"{n['train_images']:,} training images of {n['train_identities']:,} identities; "
        return (
            f"{train if len(self.train) else ''}{n['query_images']:,} queries and "
            f"{n['gallery_images']:,} gallery images of {n['test_identities']:,} identities"
        )


def make_splits(
    data: ReIDData,
    trials: int | None = None,
    *,
    train_ids: TrainIds = None,
    splits: PathLike | None = None,
    gallery: str | None = None,
    seed: int = 0,
    training: bool = True,
) -> list[Split]:
    """One checked split per trial: from a file of splits, the data's own, or random by identity.

    `train_ids` is how many identities train (default half), or "all" for a closed-set split by
    photo. `gallery` is "camera" or "random"; the data's own queries and gallery win over both.
    Without `training`, the training part may be empty.
    """
    if trials is not None and trials < 1:
        raise ValueError(f"expected one or more trials, got {trials}")
    if splits is not None and train_ids is not None:
        raise ValueError("give either a file of splits or a number of training identities")
    listed = None if splits is None else read_splits(splits, data)
    if listed is not None and (trials or 0) > len(listed):
        raise ValueError(f"{splits} has {len(listed)} splits, fewer than {trials} trials")
    result, has_own = [], data.has_role(*TESTED).any()
    for trial in range(trials or (len(listed) if listed else 1)):
        if train_ids == "all" and not (has_own and is_closed(data)):
            split = _closed_set(data, np.random.default_rng([seed, trial]))
            split = replace(split, protocol=split.protocol + REPLACED * bool(has_own))
        elif listed is not None:
            split = split_by_identity(data, *listed[trial], gallery, (seed, trial))
            split = replace(
                split, protocol=f"splits from {Path(str(splits)).name}; {split.protocol}"
            )
        else:
            count = None if train_ids == "all" else train_ids
            split = (_own if has_own else _random)(data, count, gallery, (seed, trial))
        check_split(data, split, training or len(split.train) > 0)
        result.append(split)
    return result


def read_splits(path: PathLike, data: ReIDData) -> list[tuple[np.ndarray, np.ndarray]]:
    """A JSON list of {"train": [ids], "test": [ids]}. The number 7 can name the id "007"."""
    try:
        entries = json.loads(Path(path).read_bytes())
        sides = [(list(entry["train"]), list(entry["test"])) for entry in entries]
        sides[0]
    except (ValueError, TypeError, LookupError) as error:
        raise ValueError(
            f'{path} is not a JSON list of {{"train": [ids], "test": [ids]}}: {error!r}'
        ) from error
    known = set(data.ids.tolist())
    padded = [name for name in known if name.isdecimal()]
    numbers = {int(name): name for name in padded}

    def resolve(ids: Sequence[object]) -> np.ndarray:
        if len(numbers) == len(padded):
            ids = [numbers.get(i, i) if isinstance(i, int) else i for i in ids]
        names = as_text(np.array(ids, dtype=object))
        absent = sorted(set(names.tolist()) - known)
        if absent:
            raise ValueError(f"{path} names ids that {data.source} lacks: {name_some(absent)}")
        return names

    return [(resolve(train), resolve(test)) for train, test in sides]


def split_by_identity(
    data: ReIDData,
    train: Labels,
    test: Labels,
    gallery: str | None = None,
    seed: Sequence[int] = (0, 0),
    allowed: np.ndarray | bool = True,
) -> Split:
    """Train on some identities, and make queries and a gallery of others' `allowed` rows."""
    if gallery not in (None, *GALLERY_RULES):
        raise ValueError(f"unknown gallery rule {gallery!r}: expected {' or '.join(GALLERY_RULES)}")
    training = np.flatnonzero(np.isin(data.ids, as_text(train)) & data.people)
    tested = np.isin(data.ids, as_text(test)) & data.people & allowed
    distractors = ~data.junk & ~data.people & allowed
    if (query := tested & data.has_role("query", "both")).any():
        items = data.has_role("gallery", "both")
        rows = np.flatnonzero(query), np.flatnonzero(items & (tested | distractors))
        return Split(training, *rows, "the data's own queries and gallery")
    cameras = np.array([]) if data.views is None else np.unique(data.views[~data.junk])
    if gallery == "camera" or (gallery is None and len(cameras) == 2):
        if len(cameras) < 2:
            raise ValueError(
                f"the camera gallery needs two cameras, but {data.source} has one or none"
            )
        query = tested & (data.views == cameras[0])
        others = f"camera {cameras[1]}" if len(cameras) == 2 else "the others"
        protocol = f"camera {cameras[0]} queries {others}"
        items = tested & ~query
    else:
        order = np.random.default_rng([*seed, 1]).permutation(np.flatnonzero(tested))
        chosen = order[np.unique(data.ids[order], return_index=True)[1]]
        units = data.units()
        items = np.isin(np.arange(len(data)), chosen)
        query = tested & ~np.isin(units, units[chosen])
        protocol = "one random gallery image per identity"
    return Split(training, np.flatnonzero(query), np.flatnonzero(items | distractors), protocol)


def check_split(data: ReIDData, split: Split, training: bool = True) -> None:
    """Refuse a split that leaks, or that leaves nothing to learn from or to score."""
    test = np.union1d(split.query, split.gallery)
    shared = np.intersect1d(data.ids[split.train], data.ids[test]).tolist()
    if shared and not split.closed_set:
        raise ValueError(
            f"identities {name_some(shared)} are in both the training and the test part, which "
            "would inflate the scores: keep each on one side"
        )
    units = data.units()
    if training and not len(split.train):
        raise ValueError(
            f"{data.source} has no training part: score it as it is (euclidean) or with a model"
        )
    if training:
        first = split.train[np.unique(units[split.train], return_index=True)[1]]
        sizes = np.unique(data.ids[first], return_counts=True)[1]
        if len(sizes) < 2 or sizes.max() < 2:
            raise ValueError(
                f"training needs two or more identities, one of them with two images"
                f"{'' if data.groups is None else ' from different groups'}; this split has "
                f"{len(split.train)} training images of {len(sizes)} identities"
            )
    views = np.arange(len(data)) if data.views is None else data.views
    seen: dict[str, set[tuple[object, int]]] = {}
    for row in split.gallery:
        seen.setdefault(data.ids[row], set()).add((views[row], units[row]))
    if not any(
        view != views[row] and unit != units[row]
        for row in split.query
        for view, unit in seen.get(data.ids[row], ())
    ):
        rules = ["camera"] * (data.views is not None) + ["group"] * (data.groups is not None)
        raise ValueError(
            f"no query has a match in the gallery ({split.summary(data)})"
            + "".join(
                f"; by the {rule} rule, an image from the query's own {rule} is none"
                for rule in rules
            )
        )


def check_copies(data: ReIDData, split: Split, digests: np.ndarray) -> None:
    """Refuse one image, under any name, on two sides of the split."""
    sides = {"training": split.train, "query": split.query, "gallery": split.gallery}
    copies = []
    for first, second in (("training", "query"), ("training", "gallery"), ("query", "gallery")):
        where: dict[int, list[int]] = {}
        for row in sides[first]:
            where.setdefault(digests[row], []).append(row)
        for row in sides[second]:
            for twin in where.get(digests[row], ()):
                # A closed set's gallery is its training part.
                harmless = split.closed_set and (first, second) == ("training", "gallery")
                # Between queries and gallery, the camera rule already drops such a copy.
                if first == "query" and data.views is not None:
                    one_camera = data.views[row] == data.views[twin]
                    harmless = one_camera and data.ids[row] == data.ids[twin]
                if not harmless and not (first == "query" and row == twin):
                    copies.append(f"{data.name(twin)} ({first}) = {data.name(row)} ({second})")
    if copies:
        raise ValueError(
            f"the same image is on two sides of the split, which would inflate the scores; "
            f"remove one of each: {name_some(copies)}"
        )


def is_closed(data: ReIDData) -> bool:
    """Whether the data's own split tests the identities that it trains on."""
    tested = _identities(data, data.has_role(*TESTED))
    known = np.isin(tested, data.ids[data.has_role("train")])
    return bool(known.any() and known.mean() >= CLOSED_SHARE)


def _own(data: ReIDData, count: int | None, gallery: str | None, seed: Sequence[int]) -> Split:
    """The data's own split, with `count` of its training identities."""
    trains, tests = data.has_role("train") & data.people, data.has_role(*TESTED)
    train, closed = _identities(data, trains), is_closed(data)
    if count is not None and not 2 <= count <= len(train):
        raise ValueError(f"expected 2 to {len(train)} training identities, got {count}")
    if not data.has_role("test", "query", "both").any():
        raise ValueError(f"{data.source} has a gallery but no queries")
    chosen = np.random.default_rng(seed).permutation(train)[:count]
    training = np.flatnonzero(trains & np.isin(data.ids, chosen))
    if closed and not data.has_role("gallery", "both").any():
        protocol = "the data's own split, closed-set: its test photos query its training photos"
        query = np.flatnonzero(tests & data.people)
        return Split(training, query, np.flatnonzero(trains), protocol, closed_set=True)
    split = split_by_identity(data, [], _identities(data, tests), gallery, seed, tests)
    protocol = "the data's own split; " * bool(not data.has_role("query", "both").any())
    protocol += split.protocol + "; closed-set" * closed
    return replace(split, train=training, protocol=protocol, closed_set=closed)


def _identities(data: ReIDData, rows: np.ndarray) -> np.ndarray:
    """In order of appearance, so that a split does not depend on what they are called."""
    ids = data.ids[rows & data.people]
    return ids[np.sort(np.unique(ids, return_index=True)[1])]


def _random(data: ReIDData, count: int | None, gallery: str | None, seed: Sequence[int]) -> Split:
    everyone = np.random.default_rng(seed).permutation(_identities(data, data.people))
    count = len(everyone) // 2 if count is None else count
    if not 2 <= count <= len(everyone) - 2:
        # Two "identities" are as likely to be two halves of a data set.
        advice = ". For known individuals, train on all identities (--train-ids all)"
        raise ValueError(
            f"cannot train on {count} of {len(everyone)} identities ({name_some([*everyone], 4)}): "
            f"training and test need two each{advice * (len(everyone) > 2)}"
        )
    split = split_by_identity(data, everyone[:count], everyone[count:], gallery, seed)
    return replace(split, protocol=f"random split by identity; {split.protocol}")


def _closed_set(data: ReIDData, random: np.random.Generator) -> Split:
    """A quarter of each identity's groups or photos query the rest, which also train."""
    units, held, couples = data.units(), [], 0
    for identity in random.permutation(np.unique(data.ids[data.people])):
        own = random.permutation(np.unique(units[data.ids == identity]))
        couples += len(own) == 2
        # Holding out one of just two costs that identity its only pair, so most keep both.
        count = max(1, len(own) // 4) if len(own) > 2 else int(len(own) == 2 and couples % 3 == 1)
        held += own[:count].tolist()
    query = np.isin(units, held)
    rest = np.flatnonzero(data.people & ~query)
    protocol = "closed-set: held-out photos of the training identities query their other photos"
    return Split(rest, np.flatnonzero(query), rest, protocol, closed_set=True)
