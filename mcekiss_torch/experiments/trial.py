"""Scoring fitted metrics on the test part of one split."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ..core.devices import home
from ..core.embedding import Embedding, distance_blocks, row_blocks
from ..core.processes import gather_objects, own_share
from ..core.tensors import join
from ..data.images import load_images
from ..data.splits import Split
from ..evaluation.open_set import Closest, ranked_list
from ..evaluation.ranking import Matches
from ..evaluation.reranking import Reranker
from ..evaluation.scores import AveragePrecision, Scores, score_blocks
from ..metric import MCEKISS
from ..reid.source import Source
from .results import Strip, Trial

MAX_RANK, STRIP_LENGTH, STRIPS_OF_EACH_KIND = 50, 10, 4


@torch.no_grad()
def embed_rows(source: Source, rows: np.ndarray, metrics: Sequence[MCEKISS]) -> list[Embedding]:
    """The rows under every metric, from one pass over their images."""
    frozen = [metric.freeze() for metric in metrics]
    blanks = [metric.embed(torch.empty(0, metric.width)) for metric in frozen]
    joined = source.features(rows, lambda x: join([metric.embed(x).vectors for metric in frozen]))
    device = home(joined.nbytes, source.device)
    columns = joined.split([z.vectors.shape[1] for z in blanks], 1)
    return [Embedding(v, z.weights).to(device) for v, z in zip(columns, blanks, strict=True)]


@torch.no_grad()
def run_trial(
    source: Source,
    split: Split,
    metrics: Sequence[MCEKISS],
    rerank: bool,
    ap: AveragePrecision,
) -> list[Trial]:
    data, count = source.data, len(split.query)
    ids, cameras, groups = zip(data.labels(split.query), data.labels(split.gallery), strict=True)
    matches = Matches.of((count, len(split.gallery)), ids, cameras, groups)
    embeddings = embed_rows(source, np.concatenate([split.query, split.gallery]), metrics)
    trials = []
    for metric, z in zip(metrics, embeddings, strict=True):
        query, gallery = z[:count], z[count:]
        scores, closest = _score(query, gallery, matches, rerank, ap, source.distributed)
        open_set = None
        if metric.calibration is not None:
            identities = len(np.unique(data.ids[split.gallery]))
            size = len(split.gallery)
            views = data.views
            apart = (
                views is not None and not np.isin(views[split.query], views[split.gallery]).any()
            )
            threshold = metric.calibration.threshold(
                identities, size, size * split.closed_set, apart
            )
            open_set = {"asked": metric.calibration.rate, "threshold": threshold.value}
            open_set |= {"supported": threshold.supported, **closest.rates(threshold.value)}
        strips = (
            []
            if data.features is not None
            else _strips(source, split, query, gallery, matches, closest)
        )
        trials.append(Trial(scores, metric.report, closest, open_set, strips))
    return trials


def _score(
    query: Embedding,
    gallery: Embedding,
    matches: Matches,
    rerank: bool,
    ap: AveragePrecision,
    distributed: bool,
) -> tuple[Scores, Closest]:
    """The threshold is for plain distances, so they are looked at before any re-ranking."""
    rows = row_blocks(len(query), len(gallery))
    found: list[Closest] = []

    def observed() -> Iterator[tuple[slice, Tensor]]:
        for block in distance_blocks(query, gallery, rows[own_share(len(rows), distributed)]):
            found.append(Closest.of(block[1], block[0], matches))
            yield block

    blocks = (
        Reranker(query, gallery, distributed=distributed).blend(observed())
        if rerank
        else observed()
    )
    scores = score_blocks(blocks, matches, MAX_RANK, ap, distributed)
    pieces = [piece for share in gather_objects(found, distributed) for piece in share]
    return scores, Closest(
        torch.cat([p.genuine for p in pieces]), torch.cat([p.impostor for p in pieces])
    )


def _strips(
    source: Source,
    split: Split,
    query: Embedding,
    gallery: Embedding,
    matches: Matches,
    closest: Closest,
) -> list[Strip]:
    """Ranked lists of a few queries that succeed and a few that fail, evenly spaced among each."""
    data, right = source.data, closest.genuine < closest.impostor
    assert source.descriptor is not None
    strips = []
    for kind in (right, closest.genuine.isfinite() & ~right):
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
