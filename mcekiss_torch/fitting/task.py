"""A fit's inputs, and its two passes over the rows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..core.pairs import PairLabels, turns
from ..core.parts import consecutive
from ..core.processes import add_up, place
from ..core.progress import track
from ..data.rows import Rows
from ..metric import Reduction, Settings
from ..metric.statistics import PairWeights, Statistics
from . import recipe
from .folds import Fold, Survey, reduce, seeded, some_rows


class Task:
    """Deals the identities into lots and picks the rows to keep, alike on every process."""

    def __init__(
        self, rows: Rows, settings: Settings, validation: Fold | None, rate: float | None
    ) -> None:
        self.rows, self.settings, self.validation, self.rate = rows, settings, validation, rate
        labels, like, seed = rows.labels, rows.like, settings.seed
        unpaired = labels.classes[0][1].bincount(labels.partners) == 0
        self.identities = int((~unpaired).sum())
        count = min(max(self.identities // recipe.LEAST_FOLD_IDENTITIES, 2), recipe.FOLDS)
        count += self.identities == recipe.LEAST_IDENTITIES  # Each fold must train on two.
        order = torch.randperm(len(unpaired), generator=seeded(seed))
        turn = order[unpaired[order].argsort(stable=True)].argsort()
        self.lots = turn[labels.classes[0][1]] % count
        self.spared = _spared(labels, turn // count % 2 == 1, seed)
        room = min(recipe.SAMPLE_ROWS, recipe.SAMPLE_BYTES // (like.shape[1] * like.element_size()))
        limit = max(room, (settings.pca or recipe.MOST_RANK) + 1)
        #: The rows that are kept once reduced, and which of those are also held raw at first.
        self.kept = some_rows(labels, max(recipe.KEPT_ROWS, limit), seed)
        self.sampled = some_rows(labels[self.kept], limit, seed)

    def sample(self) -> Survey:
        """The sampled rows as they are."""
        rows, wanted = self.rows, self.kept[self.sampled]
        x = rows.take(wanted)
        if all((block == x[0]).all() for block in x.split(256)):
            raise ValueError("all training rows are equal, so they cannot tell identities apart")
        return self._survey(x, wanted, self.validation)

    def survey(
        self, sample: Survey, reductions: Sequence[Reduction], balanced: bool, across: bool = True
    ) -> Survey:
        """Each process reduces its own rows. Only sums and the kept rows pass between them."""
        rows, device = self.rows, self.rows.like.device
        labels = rows.labels if across else replace(rows.labels, across=False)
        spans = consecutive(r.rank + r.sketch_width for r in reductions)
        widths = [r.rank + min(r.sketch_width, recipe.TAIL_COLUMNS) for r in reductions]
        zeros = partial(Statistics.zeros, across=labels.across, device=device)
        statistics = [[zeros(width) for _ in self.lots.unique()] for width in widths]

        def shares(x: Tensor, lots: Tensor) -> Iterator[tuple[Statistics, Tensor, Tensor]]:
            """For each lot and part: its statistics, its rows' columns and which rows those are."""
            for lot in lots.unique().tolist():
                for own in (lots == lot).nonzero()[:, 0].split(recipe.CHUNK_ROWS):
                    for part, (start, _), width in zip(statistics, spans, widths, strict=True):
                        yield part[lot], x[own, start : start + width], own

        kept = torch.zeros((len(self.kept), spans[-1][1]), dtype=rows.like.dtype)
        slots = torch.full((len(labels),), -1).index_put_((self.kept,), torch.arange(len(kept)))
        classes = sum(int((codes.bincount() > 1).sum()) for _, codes in labels.classes)
        waves = labels.classes[0][1] % -(-classes * kept[0].nbytes // recipe.CLASS_SUM_BYTES)
        for wave in ((waves == number).nonzero()[:, 0] for number in waves.unique()):
            weights, lots = PairWeights.of(labels[wave], balanced), self.lots[wave]
            sums = rows.like.new_zeros((len(weights.classes), kept.shape[1]))
            for places, x in self._reduced(wave, sample, reductions):
                for share, block, own in shares(x, lots[places]):
                    share.add_rows(block, labels[wave[places[own]]], weights.counts[places[own]])
                    share.add_pairs(block, weights.rows[places[own]])
                for members in weights.members[:, places].to(device):
                    sums.index_add_(0, members, x)
                slot = slots[wave[places]]
                kept[slot[slot >= 0]] = x[slot >= 0].cpu()
            # An identity's rows may lie with several processes, so its sums are squared only now.
            add_up(sums, rows.distributed)
            class_lots = lots.new_zeros(len(sums)).index_put_((weights.members,), lots)
            if place(rows.distributed)[0] == 0:
                for share, block, own in shares(sums, class_lots):
                    share.add_pairs(block, weights.classes[own])
            del sums
        for values in [kept, *(field for part in statistics for share in part for field in share)]:
            if not add_up(values, rows.distributed).sum().isfinite():
                raise ValueError("the training features hold NaN, or values too large to square")
        for part in statistics:  # Summed, they need no more precision than the features have.
            part[:] = [Statistics(*(field.to(kept.dtype) for field in share)) for share in part]

        def summed(part: int, some: Tensor) -> Statistics:
            x = kept[some, spans[part][0] : spans[part][0] + widths[part]]
            return Statistics.of(x.to(device), labels[self.kept[some]], balanced)

        return self._survey(kept, self.kept, sample.validation, statistics, summed)

    def _survey(self, x: Tensor, which: Tensor, *others: Any) -> Survey:
        roles = self.rows.numbers[which], self.lots[which], self.spared[which]
        return Survey(x, self.rows.labels[which], *roles, self.rows.like.device, *others)

    def _reduced(
        self, wanted: Tensor, sample: Survey, reductions: Sequence[Reduction]
    ) -> Iterator[Sequence[Tensor]]:
        """Places in `wanted` and reduced rows, in chunks large enough to multiply quickly."""
        sampled, rows = self.kept[self.sampled], self.rows
        known = torch.isin(wanted, sampled) & rows.in_order
        if known.any() and place(rows.distributed)[0] == 0:
            x = sample.features[torch.isin(sampled, wanted)].to(sample.device)
            yield known.nonzero()[:, 0], x
        chunk, others = [], (~known).nonzero()[:, 0]
        for places, x in track(rows.read(wanted[others]), "summing statistics"):
            chunk.append((others[places], reduce(reductions, x)))
            if sum(len(done) for done, _ in chunk) >= recipe.CHUNK_ROWS:
                yield [torch.cat(column) for column in zip(*chunk, strict=True)]
                chunk = []
        if chunk:
            yield [torch.cat(column) for column in zip(*chunk, strict=True)]


def _spared(labels: PairLabels, may_lose_pairs: Tensor, seed: int) -> Tensor:
    """Which rows stand for later photos: a share of each identity's cameras, groups or rows.

    An identity with just two of those gives one only if `may_lose_pairs` says so.
    """
    identity = labels.classes[0][1]
    unit = labels.classes[1][1] if labels.classes[1:] else torch.arange(len(labels))
    owner = unit.new_zeros(int(unit.max()) + 1).index_put_((unit,), identity)
    order, units = torch.randperm(len(owner), generator=seeded(seed)), owner.bincount()
    turn = turns(owner[order])[order.argsort()]
    count = (units * recipe.SPARED_SHARE).long().clamp_min(1) * (units + may_lose_pairs > 2)
    return (turn < count[owner])[unit]
