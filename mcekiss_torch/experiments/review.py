"""Photos whose labels a user should look at again."""

import numpy as np
import torch

from ..core.embedding import Embedding
from ..core.labels import encode
from ..data.images import load_images
from ..evaluation.doubts import Doubt, Doubts
from ..metric import Mahalanobis
from ..reid.source import Source
from .results import Review, Strip
from .trial import embed_rows

#: Test images are checked if there are no more than so many images in all.
MOST_ROWS = 4096
#: So many more photos of the doubted label are shown.
SHOWN = 2


def doubt_tested(
    source: Source, metric: Mahalanobis, z: Embedding, tested: np.ndarray, trained: np.ndarray
) -> Doubts:
    """Check the test rows, which `z` holds, against each other and the training rows."""
    if len(np.union1d(tested, trained)) > MOST_ROWS:
        return Doubts()
    first = np.isin(np.arange(len(tested)), np.unique(tested, return_index=True)[1])
    people = source.data.people[tested] & first & ~np.isin(tested, trained)
    rows, z = np.r_[tested[people], trained], z[torch.from_numpy(people)]
    distances = torch.cat([z.distances(x) for x in (z, *embed_rows(source, trained, [metric]))], 1)
    ids, _, groups = source.data.labels(rows)
    return Doubts.of(distances, encode(ids)[0], groups, torch.from_numpy(rows))


def renumbered(doubts: Doubts, rows: np.ndarray) -> Doubts:
    """A fit's doubts, by the data's row numbers. It was fitted on `rows`."""
    labels, duplicates = (
        [Doubt(d.strength, int(rows[d.row]), int(rows[d.match])) for d in own]
        for own in (doubts.labels, doubts.duplicates)
    )
    return Doubts(doubts.checked, labels, duplicates)


def review(source: Source, doubts: Doubts, rows: np.ndarray) -> Review:
    """Each doubted photo, the one that it resembles, and others of its label among `rows`."""
    data = source.data

    def strip(doubt: Doubt, title: str) -> Strip:
        others = rows[(data.ids[rows] == data.ids[doubt.row]) & (rows != doubt.row)][:SHOWN]
        shown, pixels = np.r_[doubt.row, doubt.match, others], None
        if source.descriptor is not None:
            pixels = load_images(source.images(shown), source.descriptor.size)
        names = {"own": data.ids[doubt.row], "other": data.ids[doubt.match]}
        title = title.format(photo=data.name(doubt.row), match=data.name(doubt.match), **names)
        return Strip(pixels, data.ids[shown].tolist(), [None] * (len(shown) - 1), title)

    pairs: dict[frozenset[str], Doubt] = {}
    for doubt in doubts.duplicates:
        pairs.setdefault(frozenset(data.ids[[doubt.row, doubt.match]].tolist()), doubt)
    return Review(
        doubts.checked,
        [strip(d, "{photo} is labelled {own}, but looks like {other}") for d in doubts.labels],
        [
            strip(d, "{own} and {other} look alike, as in {photo} and {match}")
            for d in pairs.values()
        ],
    )
