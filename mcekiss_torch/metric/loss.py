"""The MCE criterion as a drop-in loss."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..core.labels import Labels, encode
from ..core.precision import at_least_float32, inner, no_autocast
from ..core.processes import gather_rows
from .criterion import mce_criterion
from .module import MCEKISS
from .pairs import PairLabels


class MCELoss(nn.Module):
    """The mean of sigmoid(ξh − offset), h = max δ(x, x⁺) − min δ(x, x⁻) (equations 14 to 18).

    By default δ is the Euclidean distance between rows of unit length, and the loss has no state.
    With a `metric`, δ is the root of its distance, and its parameters train too. Either is scaled
    by the batch's mean. A `softness` above zero, such as 0.01, takes every positive pair
    and a soft minimum of that width over the negatives.
    With `distributed`, the loss is over all processes' batches; DDP's averaging then gives its
    gradient. Label -1 is junk, and takes part in no pair.
    """

    def __init__(
        self,
        metric: MCEKISS | None = None,
        *,
        xi: float = 2.0,
        offset: float = 0.0,
        softness: float = 0.0,
        distributed: bool = False,
    ) -> None:
        super().__init__()
        if softness < 0 or xi <= 0:
            raise ValueError(f"expected xi > 0 and softness >= 0, got {xi} and {softness}")
        self.softness = softness
        self.metric, self.xi, self.offset, self.distributed = metric, xi, offset, distributed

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
        With `cameras`, same-person pairs within one camera do not count.
        """
        labels, ref_labels = self._as_tensors(labels, ref_labels, junk=True)
        (cameras,) = self._as_tensors(cameras, junk=False)
        _check(embeddings, labels, "embeddings")
        if ref_emb is not None:
            _check(ref_emb, ref_labels, "ref_emb")
        if cameras is not None:
            _check(embeddings, cameras, "embeddings")
        if ref_emb is embeddings and (ref_labels is None or ref_labels is labels):
            ref_emb = None
        if indices_tuple is None and (
            labels is None or (ref_emb is not None and ref_labels is None)
        ):
            raise ValueError("expected labels (and ref_labels with ref_emb), or indices_tuple")
        if cameras is not None and (ref_emb is not None or indices_tuple is not None):
            raise ValueError("cameras cannot be combined with ref_emb or indices_tuple")
        if self.distributed and (ref_emb is not None or indices_tuple is not None):
            raise ValueError("distributed=True takes neither ref_emb nor indices_tuple")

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
                positive, negative = _listed_pairs(indices_tuple, distances)
            else:
                assert own is not None
                other = None if ref is None or theirs is None else PairLabels(theirs)
                positive, negative = PairLabels(own, views).masks(other)
            # Otherwise the loss would fall as embeddings collapse, or as a metric is scaled up.
            typical = (distances.abs() * negative).sum() / negative.sum().clamp_min(1)
            distances = distances * (2 / torch.where(typical > 0, typical, 1))
            # A root that keeps the sign, and whose slope is finite at zero.
            distances = distances * (distances.abs() + 1e-3).rsqrt()
            return mce_criterion(distances, positive, negative, self.xi, self.offset, self.softness)

    def _as_tensors(self, *columns: Labels | None, junk: bool) -> Sequence[Tensor | None]:
        """Lists, arrays and text get one mapping to integers. Tensors are left as they are."""
        given = [column for column in columns if column is not None]
        if all(isinstance(column, Tensor) for column in given):
            return columns
        if self.distributed:
            raise ValueError(
                "distributed=True needs labels as tensors, numbered alike on all ranks"
            )
        codes = iter(encode(*given, junk=junk))
        return [None if column is None else next(codes) for column in columns]

    def extra_repr(self) -> str:
        return f"xi={self.xi:g}, offset={self.offset:g}, softness={self.softness:g}"


def cosine_distances(x: Tensor, ref: Tensor | None) -> Tensor:
    """2 − 2 cos, the squared distance between rows of unit length: (N, M)."""
    if ref is None:
        # The norms are the product's diagonal, so nothing else has to pass over the embeddings.
        products = inner(x, x)
        rows = columns = _inverse_root(products.diagonal())
    else:
        products = x @ ref.T
        rows, columns = _inverse_root(x.square().sum(1)), _inverse_root(ref.square().sum(1))
    return 2 - products * (2 * rows[:, None] * columns)


def _inverse_root(squares: Tensor) -> Tensor:
    return torch.where(squares > 1e-24, squares, 1).rsqrt()


def _check(embeddings: Tensor, labels: Tensor | None, name: str) -> None:
    if embeddings.ndim != 2:
        raise ValueError(f"expected {name} of shape (N, D), got {tuple(embeddings.shape)}")
    if labels is not None and labels.shape != embeddings.shape[:1]:
        raise ValueError(
            f"expected one label per row of {name} {tuple(embeddings.shape)}, "
            f"got {tuple(labels.shape)}"
        )


def _listed_pairs(indices: Sequence[Tensor], distances: Tensor) -> tuple[Tensor, Tensor]:
    if len(indices) not in (3, 4):
        raise ValueError(
            f"expected indices (a, p, n) or (a1, p, a2, n), got {len(indices)} tensors"
        )
    lists = (indices[0], indices[1]), (indices[0] if len(indices) == 3 else indices[2], indices[-1])
    blank = torch.zeros_like(distances, dtype=torch.bool)
    positive, negative = (
        blank.index_put(tuple(i.to(blank.device).long() for i in pair), blank.new_ones(()))
        for pair in lists
    )
    return positive, negative
