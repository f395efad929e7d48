"""Scoring a distance matrix, or features block by block."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from ..core.devices import CPU, default_device
from ..core.embedding import Embedding, Metric, distance_blocks, embed_pair, row_blocks
from ..core.labels import Labels
from ..core.processes import gather_objects, own_share
from ..core.progress import track
from ..core.tensors import Matrix, as_matrix, cat
from .ranking import Matches
from .reranking import Reranker

AveragePrecision = Literal["plain", "trapezoid"]


@dataclass(frozen=True, eq=False)
class Scores:
    """Fractions, over the queries that have a true match. `cmc[0]` is rank 1."""

    cmc: np.ndarray
    mean_ap: float
    mean_inp: float
    queries: int
    skipped: int
    ap: AveragePrecision
    #: For every query, the rank of its first true match, from 1; 0 if it has none.
    first_match: np.ndarray

    def summary(self) -> dict[str, float]:
        ranks = {f"rank{k}": float(self.cmc[k - 1]) for k in (1, 5, 10, 20) if k <= len(self.cmc)}
        return {**ranks, "mAP": self.mean_ap, "mINP": self.mean_inp}

    def _counted(self) -> str:
        return f"{self.queries} queries counted, {self.skipped} without a match; {self.ap} AP"

    def __repr__(self) -> str:
        values = ", ".join(f"{name} {value:.1%}" for name, value in self.summary().items())
        return f"Scores({values}; {self._counted()})"

    def _repr_html_(self) -> str:
        head = "".join(f"<th>{name}</th>" for name in self.summary())
        cells = "".join(f"<td>{value:.1%}</td>" for value in self.summary().values())
        return f"<table><caption>{self._counted()}</caption><tr>{head}</tr><tr>{cells}</tr></table>"


@default_device(CPU)
def evaluate(
    distances: Matrix,
    query_ids: Labels,
    gallery_ids: Labels,
    query_cameras: Labels | None = None,
    gallery_cameras: Labels | None = None,
    max_rank: int = 50,
    *,
    query_groups: Labels | None = None,
    gallery_groups: Labels | None = None,
    ap: AveragePrecision = "plain",
    block_rows: int | None = None,
) -> Scores:
    """Score distances (Q, G), where smaller is closer.

    A gallery item does not count if it is junk (id -1, blank or "unknown"), or has both the query's
    id and its camera or group. Queries with no match left are skipped. Ties count against a match.
    """
    matrix = as_matrix(distances, "distances").detach()
    cameras, groups = (query_cameras, gallery_cameras), (query_groups, gallery_groups)
    matches = Matches.of(matrix.shape, (query_ids, gallery_ids), cameras, groups)
    blocks = ((rows, matrix[rows]) for rows in _blocks(len(matrix), matrix.shape[1], block_rows))
    return score_blocks(blocks, matches, max_rank, ap)


@torch.no_grad()
@default_device(CPU)
def evaluate_features(
    query: Matrix | Embedding,
    gallery: Matrix | Embedding,
    query_ids: Labels,
    gallery_ids: Labels,
    query_cameras: Labels | None = None,
    gallery_cameras: Labels | None = None,
    max_rank: int = 50,
    *,
    metric: Metric | None = None,
    rerank: bool = False,
    query_groups: Labels | None = None,
    gallery_groups: Labels | None = None,
    ap: AveragePrecision = "plain",
    block_rows: int | None = None,
    distributed: bool = False,
) -> Scores:
    """`evaluate` from features (Q, D) and (G, D), never holding the whole distance matrix.

    No metric means Euclidean. With `distributed`, every process passes the same arguments, does a
    share of the work and gets the same scores.
    """
    q, g = embed_pair(query, gallery, metric)
    cameras, groups = (query_cameras, gallery_cameras), (query_groups, gallery_groups)
    matches = Matches.of((len(q), len(g)), (query_ids, gallery_ids), cameras, groups)
    rows = _blocks(len(q), len(g), block_rows)
    rows = rows[own_share(len(rows), distributed)]
    blocks = distance_blocks(q, g, rows)
    if rerank:
        blocks = Reranker(q, g, distributed=distributed).blend(blocks)
    return score_blocks(track(blocks, "scoring", len(rows)), matches, max_rank, ap, distributed)


def score_blocks(
    blocks: Iterable[tuple[slice, Tensor]],
    matches: Matches,
    max_rank: int,
    ap: AveragePrecision,
    distributed: bool = False,
) -> Scores:
    if max_rank < 1:
        raise ValueError(f"expected max_rank of 1 or more, got {max_rank}")
    if ap not in ("plain", "trapezoid"):
        raise ValueError(f"expected ap 'plain' or 'trapezoid', got {ap!r}")
    own = [matches.rank(block, rows, ap == "trapezoid") for rows, block in blocks]
    ranks = cat([block for share in gather_objects(own, distributed) for block in share])
    matches.check(ranks)
    counted = ranks.first > 0
    queries = int(counted.sum())
    hits = ranks.first[counted].clamp_max(max_rank + 1).bincount(minlength=max_rank + 1)
    return Scores(
        cmc=hits[1 : max_rank + 1].cumsum(0).numpy() / queries,
        mean_ap=float(ranks.ap[counted].mean()),
        mean_inp=float(ranks.inp[counted].mean()),
        queries=queries,
        skipped=len(counted) - queries,
        ap=ap,
        first_match=ranks.first.numpy(),
    )


def _blocks(queries: int, gallery: int, block_rows: int | None) -> list[slice]:
    return (
        row_blocks(queries, gallery) if block_rows is None else row_blocks(queries, 1, block_rows)
    )
