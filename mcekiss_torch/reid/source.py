"""The features of a data set's rows, made when they are needed."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.devices import CPU
from ..core.embedding import row_blocks
from ..core.processes import assemble, fail_together, gather_objects, place
from ..core.progress import track
from ..data.dataset import ReIDData
from ..data.images import digests, stream_images
from ..data.rows import Rows
from ..descriptors import Descriptor
from ..fitting.methods import fit_guessed, fit_rows
from ..metric import Mahalanobis
from .extraction import collect, on_device

#: Decoded images and features are kept on the CPU if they fit in so many bytes, else made again.
PIXEL_BUDGET, FEATURE_BUDGET = 256 << 20, 512 << 20


class Source:
    """Serves some rows of a data set, whether it holds images or features.

    Making one reads every needed image once, so that all the unreadable ones are named before any
    long work. With `distributed`, every process makes the same calls, and each row belongs to one.
    """

    def __init__(
        self,
        data: ReIDData,
        descriptor: Descriptor | None,
        rows: np.ndarray,
        device: torch.device,
        distributed: bool = False,
    ) -> None:
        self.data, self.descriptor, self.device = data, descriptor, device
        self.distributed, (rank, world) = distributed, place(distributed)
        self.digests = np.zeros(len(data), dtype=np.int64)
        self._own = _positions(rows[rank::world], len(data)) >= 0
        self._pixels, self._features = data.pixels, data.features
        self._pixel_index, self._feature_index = (
            _positions(np.arange(0 if kept is None else len(data)), len(data))
            for kept in (data.pixels, data.features)
        )
        if data.features is None:
            assert descriptor is not None
            self._like = torch.empty((0, descriptor.width), device=device)
            self._scan(rows[rank::world], descriptor)
        else:
            self._like = data.features[:0].to(device)
            for block in row_blocks(len(rows), data.features.shape[1]):
                self.digests[rows[block]] = digests(data.features[rows[block]].float())

    def keep_features(self, rows: np.ndarray) -> None:
        """Extract these rows once for all later calls, if they fit the budget and are not kept."""
        own = rows[self._own[rows]]
        fits = 4 * len(rows) * self._like.shape[1] <= FEATURE_BUDGET
        if fits and (self._feature_index[own] < 0).any():
            self._features = collect((x for _, x in self.read(own)), len(own))
            self._feature_index = _positions(own, len(self.data))

    def read(self, rows: np.ndarray) -> Iterator[tuple[Tensor, Tensor]]:
        """This process's rows in batches: their places in `rows`, and features on the device."""
        places = torch.from_numpy(np.flatnonzero(self._own[rows]))
        own = rows[places.numpy()]
        if self._features is not None and (self._feature_index[own] >= 0).all():
            index = torch.from_numpy(self._feature_index[own])
            blocks = row_blocks(len(own), self._like.shape[1])
            batches = (self._features[index[block]].to(self.device) for block in blocks)
        else:
            assert self.descriptor is not None
            views = on_device(self.images(own), self.descriptor, self.device)
            batches = (self.descriptor(batch) for batch in views)
        for x in batches:
            yield places[: len(x)], x
            places = places[len(x) :]

    def features(self, rows: np.ndarray, then: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
        """All the rows' features, each batch passed through `then`, on the CPU."""
        like = then(self._like)
        blank = like.new_zeros((len(rows), like.shape[1]), device=CPU)
        pieces = ((places, then(x)) for places, x in self.read(rows))
        return assemble(pieces, blank, self.distributed)

    def fit(
        self, metrics: Sequence[Mahalanobis], rows: np.ndarray, rate: float | None, unlabelled: bool
    ) -> None:
        """Fit each metric on these rows. With `unlabelled`, nothing is taken from their ids."""
        self.keep_features(rows)
        ids, *views = self.data.labels(rows, by_id=not unlabelled)

        def training(ids: Any) -> Rows:
            labels = ids, *views
            return Rows.of(
                lambda n: self.read(rows[n.numpy()]), self._like, labels, self.distributed
            )

        def take(some: np.ndarray, then: Callable[[Tensor], Tensor]) -> Tensor:
            return self.features(rows[some], then)

        for metric in metrics:
            if unlabelled:
                fit_guessed(metric, take, len(rows), views, training, rate)
            else:
                fit_rows(metric, training(ids), None, rate)

    def images(self, rows: np.ndarray) -> Any:
        """The rows' pixels if they were kept, else their paths."""
        if self._pixels is not None and (self._pixel_index[rows] >= 0).all():
            return self._pixels[torch.from_numpy(self._pixel_index[rows])]
        assert self.data.paths is not None
        return self.data.paths[rows].tolist()

    def _scan(self, own: np.ndarray, descriptor: Descriptor) -> None:
        size = descriptor.size
        keep = self._pixels is None and descriptor.sizes == [size]
        keep = keep and len(own) * 3 * size[0] * size[1] <= PIXEL_BUDGET
        kept = torch.empty((len(own) * keep, 3, *size), dtype=torch.uint8, device=CPU)
        found: list[int] = []
        streamed = stream_images(self.images(own), [size], descriptor.least_side)
        batches = (views[size] for views in streamed)
        with fail_together(self.distributed):
            for pixels in track(batches, "reading", -(-len(own) // 256)):
                if keep:
                    kept[len(found) : len(found) + len(pixels)] = pixels
                found += digests(pixels).tolist()
        for rows, theirs in gather_objects((own, found), self.distributed):
            self.digests[rows] = theirs
        if keep:
            self._pixels, self._pixel_index = kept, _positions(own, len(self.data))


def _positions(rows: np.ndarray, size: int) -> np.ndarray:
    """Where each row is in `rows`, or -1."""
    index = np.full(size, -1)
    index[rows] = np.arange(len(rows))
    return index
