"""Ranking a gallery's entries, and answering queries from them."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ..core.embedding import row_blocks
from ..core.precision import full_precision
from ..core.threads import each
from ..evaluation.shortlists import Shortlist, identity_distances
from ..evaluation.verdicts import VERDICTS, Calibration, Judge, Uncalibrated
from ..metric.version1 import Thresholds
from .answers import Candidate, Match, SearchResult
from .codes import block_products
from .entries import Entries

MOST_CANDIDATES = 10


def judge_of(
    calibration: Calibration | Thresholds | None,
    identities: int,
    images: int,
    trained: int | None,
    cross_camera: bool,
) -> Judge:
    """For a gallery of so many identities and images, so many of them trained on, if known."""
    if isinstance(calibration, Thresholds):
        return calibration.threshold(identities, images, trained or 0, cross_camera)
    if calibration is None or trained is None:
        return calibration or Uncalibrated()
    return calibration.for_gallery(trained / images)


def answer(
    entries: Entries,
    judge: Judge,
    queries: Tensor,
    norms: Tensor,
    digests: Sequence[int | None],
    k: int,
) -> Iterator[SearchResult]:
    """For query vectors with their δ from the origin, and the digests of their images."""
    identity = torch.from_numpy(entries.identities)
    for rows in row_blocks(len(queries), len(entries)):
        scores = _products(entries, queries[rows]).T.contiguous()
        distances = norms[rows, None].to(scores) - scores
        found = Shortlist.of(identity_distances(distances, identity, judge.softness))
        verdicts, chances = judge.judge(found)
        caveat = judge.caveat(int(found.size[0]))
        for i, (own, digest) in enumerate(zip(distances.cpu(), digests[rows], strict=True)):
            listed = found.identities[i, : min(int(found.size[i]), MOST_CANDIDATES)].tolist()
            odds = [None] * len(listed) if chances is None else chances[i].tolist()
            people, verdict = dict(zip(listed, odds, strict=False)), VERDICTS[verdicts[i]]
            copies = [] if digest is None else np.flatnonzero(entries.digests == digest).tolist()
            if len(copied := set(entries.identities[copies].tolist())) == 1:
                others = {person: 0.0 for person in people if person not in copied}
                people, verdict = {copied.pop(): 1.0, **others}, "known"
            elif copies:  # The same photo is filed under several names.
                verdict = "unsure"
            yield _result(entries, own, copies, people, verdict, caveat, k)


def _products(entries: Entries, queries: Tensor) -> Tensor:
    with full_precision(device := entries.blocks[0].device):
        return torch.cat(each(lambda block: block_products(block, queries), entries.blocks, device))


def _result(
    entries: Entries,
    distances: Tensor,
    copies: list[int],
    people: dict[int, float | None],
    verdict: str,
    caveat: str | None,
    k: int,
) -> SearchResult:
    # Other images can lie below zero, but nothing is closer than a copy.
    distances[copies] = -torch.inf

    def match(row: int) -> Match:
        distance = max(float(distances[row]), 0.0 if copies else -np.inf)
        return Match(entries.paths[row], distance, entries.ids[row], row)

    candidates = []
    for person, probability in people.items():
        own = np.flatnonzero(entries.identities == person)
        best = match(int(own[distances.numpy()[own].argmin()]))
        candidates.append(Candidate(best.id or best.path or f"#{best.index}", probability, best))
    order = distances.topk(min(k, len(distances)), largest=False).indices
    return SearchResult(map(match, order.tolist()), candidates, verdict, caveat)
