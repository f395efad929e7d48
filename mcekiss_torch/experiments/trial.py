"""Scoring a fitted metric on the test part of one split."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ..core.devices import home
from ..core.embedding import Embedding, distance_blocks, row_blocks
from ..core.processes import gather_objects, own_share
from ..core.tensors import cat, join
from ..data.images import load_images
from ..data.splits import Split
from ..evaluation.calibration import independent_searches
from ..evaluation.open_set import Outcomes, ranked_list
from ..evaluation.ranking import Matches
from ..evaluation.reranking import Reranker
from ..evaluation.scores import AveragePrecision, score_blocks
from ..evaluation.verdicts import Calibration
from ..metric import Mahalanobis
from ..reid.searching import judge_of
from ..reid.source import Source
from .results import Strip, Trial

MAX_RANK, STRIP_LENGTH, STRIPS_OF_EACH_KIND = 50, 10, 4
#: Distances at a time. Verdicts make several copies of them.
BLOCK = 1 << 22


@torch.no_grad()
def embed_rows(source: Source, rows: np.ndarray, metrics: Sequence[Mahalanobis]) -> list[Embedding]:
    """The rows under every metric, from one pass over their images."""
    frozen = [metric.freeze() for metric in metrics]
    blanks = [metric.embed(torch.empty(0, metric.width)) for metric in frozen]
    joined = source.features(rows, lambda x: join([metric.embed(x).packed() for metric in frozen]))
    device = home(joined.nbytes, source.device)
    columns = joined.split([z.packed().shape[1] for z in blanks], 1)
    return [Embedding.unpack(x, z).to(device) for x, z in zip(columns, blanks, strict=True)]


@torch.no_grad()
def run_trial(
    source: Source,
    split: Split,
    metric: Mahalanobis,
    z: Embedding,
    rerank: bool,
    ap: AveragePrecision,
) -> Trial:
    """`z` holds the split's queries and then its gallery."""
    data, count, size = source.data, len(split.query), len(split.gallery)
    ids, cameras, groups = zip(data.labels(split.query), data.labels(split.gallery), strict=True)
    matches = Matches.of((count, size), ids, cameras, groups)
    query, gallery, calibration = z[:count], z[count : count + size], metric.calibration
    # Like an unlabelled image in a gallery, a distractor stands for itself.
    own = torch.from_numpy(np.where(data.people[split.gallery], 0, 1 + np.arange(size)))
    identity = torch.where(own > 0, -own, matches.gallery_ids).unique(return_inverse=True)[1]
    identities = len(np.unique(data.ids[split.gallery]))
    views = data.views
    apart = views is not None and not np.isin(views[split.query], views[split.gallery]).any()
    judge = judge_of(calibration, identities, size, size * split.closed_set, apart)
    rows, found = row_blocks(count, size, BLOCK), []

    def observed() -> Iterator[tuple[slice, Tensor]]:
        """Verdicts are on plain distances, so they are reached before any re-ranking."""
        share = rows[own_share(len(rows), source.distributed)]
        for block, distances in distance_blocks(query, gallery, share):
            found.append(Outcomes.of(distances, block, matches, identity, judge))
            yield block, distances

    blocks = observed()
    if rerank:
        blocks = Reranker(query, gallery, distributed=source.distributed).blend(blocks)
    scores = score_blocks(blocks, matches, MAX_RANK, ap, source.distributed)
    outcomes = cat([x for share in gather_objects(found, source.distributed) for x in share])
    open_set = None
    if calibration is not None:
        searches = independent_searches(matches.query_ids[outcomes.genuine.isfinite()])
        open_set = outcomes.rates() | {"searches": searches, "strangers": searches}
        open_set |= {"asked": calibration.rate, "identities": identities}
        open_set["supported"] = getattr(judge, "supported", not judge.caveat(identities))
        if split.closed_set:
            open_set |= held_out_strangers(metric)
    strips = (
        []
        if data.features is not None
        else _strips(source, split, query, gallery, matches, outcomes)
    )
    return Trial(scores, metric.report, outcomes, open_set, strips)


def held_out_strangers(metric: Mahalanobis) -> dict[str, float]:
    """A closed set has no strangers, but the fit's own folds had."""
    found = metric.calibration
    if not isinstance(found, Calibration):
        return {}
    return {"false_accept_rate": found.strangers_named, "strangers": found.strangers}


def _strips(
    source: Source,
    split: Split,
    query: Embedding,
    gallery: Embedding,
    matches: Matches,
    outcomes: Outcomes,
) -> list[Strip]:
    """Ranked lists of a few queries that succeed and a few that fail, evenly spaced among each."""
    data, right = source.data, outcomes.genuine < outcomes.impostor
    assert source.descriptor is not None
    strips = []
    for kind in (right, outcomes.genuine.isfinite() & ~right):
        rows = kind.nonzero()[:, 0].tolist()
        for row in rows[:: max(1, len(rows) // STRIPS_OF_EACH_KIND)][:STRIPS_OF_EACH_KIND]:
            columns = ranked_list(query, gallery, row, matches, STRIP_LENGTH).numpy()
            shown = np.array([split.query[row], *split.gallery[columns]])
            strips.append(
                Strip(
                    load_images(source.images(shown), source.descriptor.size),
                    data.ids[shown].tolist(),
                    (data.ids[shown[1:]] == data.ids[shown[0]]).tolist(),
                    data.name(shown[0]),
                )
            )
    return strips
