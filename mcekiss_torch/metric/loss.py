"""The minimum classification error criterion (equations 14 to 18), and a drop-in loss on it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..core.labels import JUNK, Labels, encode
from ..core.pairs import PairLabels
from ..core.precision import at_least_float32, inner, no_autocast
from ..core.processes import gather_rows
from .module import Mahalanobis

_FAR = 1e30
#: Below this squared distance, the root turns into a straight line.
ROOT_FLOOR = 1e-3
#: The default softness is the least, plus the other times the squared share of pairs in error.
LEAST_SOFTNESS, ADDED_SOFTNESS = 0.005, 0.25
#: That form has a term for every positive pair, and this offset turns it towards the harder ones.
SOFT_OFFSET = 1.0


class Terms(NamedTuple):
    """A loss per anchor (N,) or per pair (N, M), which is zero unless it is `counted`."""

    losses: Tensor
    counted: Tensor

    def mean(self) -> Tensor:
        return self.losses.sum() / self.counted.sum().clamp_min(1)


class BatchStats(NamedTuple):
    """What to watch while training. A mean of nothing is NaN."""

    #: The rows with both a positive and a negative, and the share of those whose farthest positive
    #: is no nearer than their nearest negative.
    anchors: int
    error_rate: float
    #: The mean squared distances: 2 − 2 cos, or the metric's.
    same_distance: float
    different_distance: float

    @classmethod
    def of(cls, distances: Tensor, positive: Tensor, negative: Tensor) -> BatchStats:
        usable = positive.any(1) & negative.any(1)
        errors = _errors(distances, positive, negative)[usable] if usable.any() else distances[:0]
        means = (errors >= 0).float().mean(), distances[positive].mean(), distances[negative].mean()
        return cls(int(usable.sum()), *map(float, means))


def mce_terms(
    distances: Tensor,
    positive: Tensor,
    negative: Tensor,
    xi: float,
    offset: float = 0.0,
    softness: float | None = 0.0,
    symmetric: bool = False,
) -> Terms:
    """sigmoid(ξh − offset), from distances and boolean pair masks, all (N, M).

    With no softness, h = max δ(x, x⁺) − min δ(x, x⁻) for every row (equation 14).
    With softness s, h = δ(x, x⁺) + s log Σ exp(−δ(x, x⁻) / s) for every positive pair.
    With None, s follows the share of those pairs that are no nearer than the nearest negative, and
    the negatives are those of whichever end of the pair has nearer ones. `symmetric` says that the
    columns' are the rows'.
    Rows without a positive and a negative do not count.
    """
    counted = positive & negative.any(1, keepdim=True)
    if not distances.numel():
        return Terms(distances, counted)
    if softness == 0:
        errors, counted = _errors(distances, positive, negative), counted.any(1)
    else:
        others = torch.where(negative, distances, _FAR)
        nearest = _least(others)
        width = _following(distances >= nearest, counted, nearest) if softness is None else softness
        rival = _soft_least(others, nearest, width)
        if softness is None:
            columns = others.T
            theirs = rival if symmetric else _soft_least(columns, _least(columns), width)
            rival = torch.where(rival <= theirs.T, rival, theirs.T)
        errors = distances - rival
    return Terms(torch.where(counted, torch.sigmoid(xi * errors - offset), 0), counted)


def _least(rows: Tensor) -> Tensor:
    return rows.detach().amin(1, keepdim=True)


def _soft_least(rows: Tensor, least: Tensor, width: Tensor | float) -> Tensor:
    return least - width * ((least - rows) / width).exp().sum(1, keepdim=True).log()


def _following(wrong: Tensor, counted: Tensor, like: Tensor) -> Tensor:
    """While most pairs are wrong, the nearest negative is noise. Later, it is all that matters."""
    share = (wrong & counted).sum(dtype=like.dtype) / counted.sum().clamp_min(1)
    return LEAST_SOFTNESS + ADDED_SOFTNESS * share.square()


def _errors(distances: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
    farthest = torch.where(positive, distances, -_FAR).max(1).values
    return farthest - torch.where(negative, distances, _FAR).min(1).values


class MCELoss(nn.Module):
    """The mean of sigmoid(ξh − offset), where h is a classification error (equations 14 to 18).

    h is a positive pair's δ less a soft minimum over the anchor's negatives, `softness` wide. By
    default that shrinks as fewer of the batch's pairs are in error, the anchor is whichever end of
    the pair has nearer negatives, and the offset is 1. With a softness given, the offset is 0.
    `softness=0` is the paper's h = max δ(x, x⁺) − min δ(x, x⁻).
    By default δ is the Euclidean distance between rows of unit length, and the loss has no state.
    With a `metric`, δ is the root of its distance, and its parameters train too. Either is scaled
    by the batch's mean; with `standardize`, δ is the squared distance in units of its deviation.
    With `distributed`, the loss is over all processes' batches; DDP's averaging then gives its
    gradient. Label -1 is junk, and takes part in no pair.
    """

    def __init__(
        self,
        metric: Mahalanobis | None = None,
        *,
        xi: float = 5.0,
        offset: float | None = None,
        softness: float | None = None,
        standardize: bool = False,
        distributed: bool = False,
    ) -> None:
        super().__init__()
        if (softness or 0) < 0 or xi <= 0:
            raise ValueError(f"expected xi > 0 and softness >= 0, got {xi} and {softness}")
        if offset is None:
            offset = SOFT_OFFSET if softness is None else 0.0
        self.softness, self.standardize = softness, standardize
        self.metric, self.xi, self.offset, self.distributed = metric, xi, offset, distributed
        self._batch: tuple[Tensor, Tensor, Tensor] | None = None

    @property
    def stats(self) -> BatchStats | None:
        """Of the last batch, if any. Only reading this computes them and waits for the device."""
        return self._batch and BatchStats.of(*self._batch)

    def forward(
        self,
        embeddings: Tensor,
        labels: Labels | None = None,
        indices_tuple: Sequence[Tensor] | None = None,
        ref_emb: Tensor | None = None,
        ref_labels: Labels | None = None,
        *,
        cameras: Labels | None = None,
    ) -> Tensor:
        """Embeddings (N, D) and labels (N,) -> a scalar; zero if no pair is usable.

        `indices_tuple`, (a, p, n) or (a1, p, a2, n), restricts the pairs; p and n index `ref_emb`.
        It may also be two boolean masks (N, M), of the positive and the negative pairs.
        With `cameras`, same-person pairs within one camera do not count.
        """
        return self.terms(embeddings, labels, indices_tuple, ref_emb, ref_labels, cameras).mean()

    def terms(
        self,
        embeddings: Tensor,
        labels: Labels | None,
        indices_tuple: Sequence[Tensor] | None,
        ref_emb: Tensor | None,
        ref_labels: Labels | None,
        cameras: Labels | None = None,
    ) -> Terms:
        """What `forward` averages."""
        labels, ref_labels = self._as_tensors(labels, ref_labels, junk=True)
        (cameras,) = self._as_tensors(cameras, junk=False)
        for rows, column in ((embeddings, labels), (embeddings, cameras), (ref_emb, ref_labels)):
            if rows is not None:
                _check(rows, column, "embeddings" if rows is embeddings else "ref_emb")
        if ref_emb is embeddings and (ref_labels is None or ref_labels is labels):
            ref_emb = None
        unlabelled = labels is None or (ref_emb is not None and ref_labels is None)
        if unlabelled and indices_tuple is None:
            raise ValueError("expected labels (and ref_labels with ref_emb), or indices_tuple")
        if (cameras is not None or self.distributed) and (ref_emb is not None or indices_tuple):
            raise ValueError("cameras and distributed=True take neither ref_emb nor indices_tuple")

        device = embeddings.device
        with no_autocast(device):
            x = at_least_float32(embeddings)
            ref = None if ref_emb is None else ref_emb.to(x.dtype)
            own, views, theirs = (
                None if t is None else t.to(device, non_blocking=device.type == "cuda")
                for t in (labels, cameras, ref_labels)
            )
            if self.distributed:
                x = gather_rows(x)
                own, views = (None if t is None else gather_rows(t) for t in (own, views))
            distances = cosine_distances(x, ref) if self.metric is None else self.metric(x, ref)
            if indices_tuple is not None:
                named = (own, own if ref is None else theirs)
                positive, negative = _listed_pairs(indices_tuple, distances, *named)
            else:
                assert own is not None
                other = None if ref is None or theirs is None else PairLabels(theirs)
                positive, negative = PairLabels(own, views).masks(other)
            self._batch = distances.detach(), positive, negative
            # Otherwise the loss would fall as embeddings collapse, or as a metric is scaled up.
            distances = (standardized if self.standardize else _rooted)(distances, negative)
            symmetric = ref is None and indices_tuple is None
            options = self.xi, self.offset, self.softness, symmetric
            return mce_terms(distances, positive, negative, *options)

    def _as_tensors(self, *columns: Labels | None, junk: bool) -> Sequence[Tensor | None]:
        """Lists, arrays and text get one mapping to integers. Tensors are left as they are."""
        given = [column for column in columns if column is not None]
        if all(isinstance(column, Tensor) for column in given):
            return columns
        if self.distributed:
            raise ValueError("distributed=True needs tensor labels, numbered alike on all ranks")
        codes = iter(encode(*given, junk=junk))
        return [None if column is None else next(codes) for column in columns]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_batch": None}

    def extra_repr(self) -> str:
        return f"xi={self.xi:g}, offset={self.offset:g}, softness={self.softness}"


def cosine_distances(x: Tensor, ref: Tensor | None) -> Tensor:
    """2 − 2 cos, the squared distance between rows of unit length: (N, M)."""
    if ref is None:
        # The norms are the product's diagonal, so nothing else has to pass over the embeddings.
        products = inner(x, x)
        rows = columns = _inverse_root(products.diagonal())
    else:
        products = x @ ref.T
        rows, columns = _inverse_root(x.square().sum(1)), _inverse_root(ref.square().sum(1))
    return torch.rsub(products * rows.outer(columns), 2, alpha=2)


def _rooted(distances: Tensor, negative: Tensor) -> Tensor:
    sizes = distances.abs()
    unit = (sizes * (negative / (2 * negative.sum().clamp_min(1)).to(sizes))).sum()
    unit = torch.where(unit > 0, unit, 1)
    # A root that keeps the sign, and whose slope is finite at zero.
    return distances * (sizes.add(unit, alpha=ROOT_FLOOR) * unit).rsqrt()


def standardized(distances: Tensor, negative: Tensor) -> Tensor:
    share = negative.to(distances.dtype) / negative.sum().clamp_min(1)
    centered = distances - (distances * share).sum()
    # With one or two pairs the deviation can vanish.
    least = 1e-4 * (distances.detach().square() * share).sum() + 1e-20
    return centered * ((centered.square() * share).sum() + least).rsqrt()


def _inverse_root(squares: Tensor) -> Tensor:
    return torch.where(squares > 1e-24, squares, 1).rsqrt()


def _check(embeddings: Tensor, labels: Tensor | None, name: str) -> None:
    if embeddings.ndim != 2:
        raise ValueError(f"expected {name} of shape (N, D), got {tuple(embeddings.shape)}")
    if labels is not None and labels.shape != embeddings.shape[:1]:
        shapes = f"{tuple(embeddings.shape)}, got {tuple(labels.shape)}"
        raise ValueError(f"expected one label per row of {name} {shapes}")


def _listed_pairs(
    indices: Sequence[Tensor], distances: Tensor, labels: Tensor | None, ref_labels: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Masks of the listed pairs, without those that a miner made from junk."""
    named = torch.ones_like(distances, dtype=torch.bool)
    if labels is not None:
        named = named & (labels != JUNK)[:, None]
    if ref_labels is not None:
        named = named & (ref_labels != JUNK)
    if len(indices) == 2 and all(mask.dtype == torch.bool for mask in indices):
        return named & indices[0].to(named.device), named & indices[1].to(named.device)
    if len(indices) not in (3, 4):
        raise ValueError(f"expected indices (a, p, n) or (a1, p, a2, n), got {len(indices)}")
    lists = (indices[0], indices[1]), (indices[0] if len(indices) == 3 else indices[2], indices[-1])
    blank = torch.zeros_like(named)
    positive, negative = (
        blank.index_put(tuple(i.to(blank.device).long() for i in pair), blank.new_ones(()))
        for pair in lists
    )
    return named & positive, named & negative
