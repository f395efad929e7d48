"""Running images through a descriptor, batch by batch."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.embedding import row_blocks
from ..core.pixels import Size
from ..core.processes import gather_objects, gather_rows, own_share
from ..core.progress import track
from ..data.dataset import ReIDData
from ..data.images import ImageLike, as_batch, digests, stream_images
from ..descriptors import Descriptor

Device = str | torch.device | None
#: Decoded images are kept if they fit in this many bytes, and otherwise decoded again when needed.
PIXEL_BUDGET = 1 << 30


def pick_device(device: Device = None) -> torch.device:
    """The given device, checked, or else the best one present."""
    if device is None or device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        chosen = torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"unknown device {device!r}: expected cpu, cuda or cuda:N") from error
    if chosen.type != "cpu" and not (
        chosen.type == "cuda" and (chosen.index or 0) < torch.cuda.device_count()
    ):
        raise ValueError(
            f"device {device} is not available here: use cpu, or an NVIDIA GPU that is"
        )
    return chosen


def extract(images: Any, descriptor: Descriptor, device: Device = None) -> Tensor:
    """Features (N, D) of paths, PIL images or tensors. Threads decode while the descriptor runs."""
    items = as_batch(images)
    batches = (descriptor(p) for p in on_device(items, descriptor.size, pick_device(device)))
    return collect(batches, len(items), descriptor.width)


def batch_size(size: Size, device: torch.device) -> int:
    return max(16, (256 if device.type == "cpu" else 2048) * 128 * 48 // (size[0] * size[1]))


def on_device(images: Sequence[ImageLike], size: Size, device: torch.device) -> Iterator[Tensor]:
    """Batches of pixels. On a GPU, the next batch is copied while the caller works on this one."""
    batch = batch_size(size, device)
    batches = track(stream_images(images, size, batch), "extracting", -(-len(images) // batch))
    if device.type != "cuda":
        yield from (pixels.to(device) for pixels in batches)
        return
    copier, worker = torch.cuda.Stream(device), torch.cuda.current_stream(device)
    for pixels in batches:
        if pixels.device.type == "cpu":
            with torch.cuda.stream(copier):
                pixels = pixels.pin_memory().to(device, non_blocking=True)
            worker.wait_stream(copier)
            pixels.record_stream(worker)
        yield pixels.to(device)


def collect(batches: Iterator[Tensor], rows: int, width: int = 0) -> Tensor:
    """Join batches without holding them twice."""
    result, done = torch.empty(0, width), 0
    for batch in batches:
        if not done:
            result = batch.new_empty((rows, batch.shape[1]))
        result[done : done + len(batch)] = batch
        done += len(batch)
    return result


class Source:
    """The features of any rows of a data set, whether it holds images or features.

    Making one reads every needed image once, so that all the unreadable ones are named before any
    long work. With `distributed`, every process makes the same calls and does a share of each.
    """

    def __init__(
        self,
        data: ReIDData,
        descriptor: Descriptor | None,
        rows: np.ndarray,
        device: torch.device,
        distributed: bool = False,
    ) -> None:
        self.data, self.descriptor, self.device, self.distributed = (
            data,
            descriptor,
            device,
            distributed,
        )
        self.digests = np.zeros(len(data), dtype=np.int64)
        self._pixels, self._features = data.pixels, data.features
        self._pixel_index = self._feature_index = np.arange(len(data))
        if data.features is not None:
            for block in row_blocks(len(rows), data.features.shape[1]):
                self.digests[rows[block]] = digests(data.features[rows[block]].float())
        else:
            self._scan(rows)

    def keep_features(self, rows: np.ndarray) -> None:
        """Extract these rows now, once, for all later calls."""
        if self._features is None:
            self._features, self._feature_index = (
                self.features(rows),
                _positions(rows, len(self.data)),
            )

    def features(self, rows: np.ndarray, then: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
        """The rows' features, each batch passed through `then`, on the device."""
        if self._features is not None:
            index = torch.from_numpy(self._feature_index[rows])
            blocks = row_blocks(len(rows), self._features.shape[1], 1 << 25)
            return collect(
                (then(self._features[index[b]].to(self.device)) for b in blocks), len(rows)
            )
        assert self.descriptor is not None
        size, describe = self.descriptor.size, self.descriptor
        # Shares are whole batches, so that each batch is the same for any number of processes.
        batch = batch_size(size, self.device)
        share = own_share(-(-len(rows) // batch), self.distributed)
        own = rows[share.start * batch : share.stop * batch]
        if len(own):
            batches = on_device(self.images(own), size, self.device)
            result = collect((then(describe(pixels)) for pixels in batches), len(own))
        else:
            result = then(torch.empty((0, describe.width), device=self.device))
        return gather_rows(result, self.distributed)

    def images(self, rows: np.ndarray) -> Any:
        """The rows' pixels if they were kept, else their paths."""
        if self._pixels is not None:
            return self._pixels[torch.from_numpy(self._pixel_index[rows])]
        assert self.data.paths is not None
        return self.data.paths[rows].tolist()

    def _scan(self, rows: np.ndarray) -> None:
        assert self.descriptor is not None
        size, own = self.descriptor.size, rows[own_share(len(rows), self.distributed)]
        keep = self._pixels is None and len(rows) * 3 * size[0] * size[1] <= PIXEL_BUDGET
        kept = torch.empty((len(own) * keep, 3, *size), dtype=torch.uint8)
        found: list[int] = []
        problem = ""
        try:
            for pixels in track(
                stream_images(self.images(own), size), "reading", -(-len(own) // 256)
            ):
                if keep:
                    kept[len(found) : len(found) + len(pixels)] = pixels
                found += digests(pixels).tolist()
        except ValueError as error:
            problem = str(error)
        shares = gather_objects((found, problem), self.distributed)
        if any(problem for _, problem in shares):
            raise ValueError("; ".join(problem for _, problem in shares if problem))
        self.digests[rows] = [digest for share, _ in shares for digest in share]
        if keep:
            self._pixels = gather_rows(kept.to(self.device), self.distributed)
            self._pixel_index = _positions(rows, len(self.data))


def _positions(rows: np.ndarray, size: int) -> np.ndarray:
    """Where each row is in `rows`; out of range if it is not there."""
    index = np.full(size, size)
    index[rows] = np.arange(len(rows))
    return index
