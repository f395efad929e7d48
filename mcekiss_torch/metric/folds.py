"""Held-out identities, and scores on them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..core.embedding import Embedding
from ..evaluation.ranking import Matches
from .pairs import PairLabels

FOLDS = 5
MIN_IDENTITIES = 9
#: Rows of a fold that are scored against each other. The cost grows with their square.
MAX_HELD_OUT = 1500


@dataclass(frozen=True)
class Fold:
    """Rows to fit on, and rows of other identities to score. Validation rows follow all others."""

    train: Tensor
    train_labels: PairLabels
    held: Tensor
    held_labels: PairLabels

    @cached_property
    def masks(self) -> tuple[Tensor, Tensor]:
        return self.held_labels.masks()

    @cached_property
    def _matches(self) -> Matches:
        labels = self.held_labels
        groups = torch.arange(len(labels)) if labels.groups is None else labels.groups.cpu()
        exclusions = {"groups": (groups, groups)}
        if labels.cameras is not None:
            exclusions["cameras"] = (labels.cameras.cpu(), labels.cameras.cpu())
        return Matches(labels.ids.cpu(), labels.ids.cpu(), exclusions)

    def precision(self, held: Embedding) -> Tensor:
        """Each held-out identity's mean AP, its rows querying all the other held-out rows."""
        distances = held.distances(held).masked_fill_(~(self.masks[0] | self.masks[1]), torch.inf)
        ranks = self._matches.rank(distances, slice(None))
        counted = ranks.first > 0
        identity = self._matches.query_ids[counted].unique(return_inverse=True)[1]
        return identity.bincount(ranks.ap[counted]) / identity.bincount()


def identity_folds(labels: PairLabels, generator: torch.Generator) -> list[Fold]:
    """Up to five folds of at least three identities that have pairs; none if there are too few."""
    paired = labels.paired_identities()
    if len(paired) < MIN_IDENTITIES:
        return []
    paired = paired[torch.randperm(len(paired), generator=generator).to(paired.device)]
    count = min(FOLDS, len(paired) // 3)
    folds = []
    for i in range(count):
        out = torch.isin(labels.ids, paired[i::count])
        train, held = (~out).nonzero()[:, 0], out.nonzero()[:, 0]
        held = held[sample_rows(labels[held], MAX_HELD_OUT, generator)]
        folds.append(Fold(train, labels[train], held, labels[held]))
    return folds


def validation_fold(labels: PairLabels, held: PairLabels, generator: torch.Generator) -> Fold:
    rows = sample_rows(held, 2 * MAX_HELD_OUT, generator)
    train = torch.arange(len(labels), device=labels.ids.device)
    return Fold(train, labels, rows + len(labels), held[rows])


def sample_rows(
    labels: PairLabels, limit: int, generator: torch.Generator, each: int | None = None
) -> Tensor:
    """At most `limit` rows: random identities with a few random rows each, spread over cameras."""
    count, device = len(labels), labels.ids.device
    if count <= limit and each is None:
        return torch.arange(count, device=device)
    identity = labels.classes[0][1]
    identities = int(identity.max()) + 1
    each = each or max(6, limit // identities)
    order = torch.randperm(count, generator=generator).to(device)
    # One row of every camera and group comes before the second of any, so the sample has pairs.
    order = order[_turns(labels.classes[-1][1][order]).argsort(stable=True)]
    order = order[_turns(identity[order]) < each]
    place = torch.randperm(identities, generator=generator).to(device)[identity]
    place += identities * (labels.partners == 0)
    return order[place[order].argsort(stable=True)[:limit]]


def _turns(classes: Tensor) -> Tensor:
    """How many earlier rows are in each row's class."""
    ordered, order = classes.sort(stable=True)
    turns = torch.arange(len(classes), device=classes.device) - torch.searchsorted(ordered, ordered)
    return torch.empty_like(turns).scatter_(0, order, turns)


def held_out_precision(folds: Sequence[Fold], embeddings: Iterable[Embedding]) -> Tensor:
    """Mean AP per identity, over as many folds as there are embeddings."""
    return torch.cat([fold.precision(held) for fold, held in zip(folds, embeddings, strict=False)])


def improves(new: Tensor, old: Tensor, errors: float = 1.0) -> bool:
    """Whether per-identity scores rise by more than so many standard errors of the difference."""
    gain = new - old
    error = gain.std() / len(gain) ** 0.5 if len(gain) > 1 else 0.0
    return bool(gain.mean() > errors * error + 1e-4)
