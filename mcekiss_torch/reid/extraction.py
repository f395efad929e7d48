"""Running images through a descriptor, batch by batch."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.devices import CPU, Device, default_device, pick_device
from ..core.pixels import Size
from ..core.progress import track
from ..data.images import ImageLike, as_batch, stream_images
from ..descriptors import Descriptor


@default_device(CPU)
def extract(images: Any, descriptor: Descriptor, device: Device = None) -> Tensor:
    """Features (N, D) of paths, PIL images or tensors, on the CPU whichever device computes them.

    Threads decode while the descriptor runs.
    """
    items = as_batch(images)
    batches = (descriptor(p) for p in on_device(items, descriptor.size, pick_device(device)))
    return collect(batches, len(items), descriptor.width)


def batch_size(size: Size, device: torch.device) -> int:
    return max(16, (256 if device.type == "cpu" else 1024) * 128 * 48 // (size[0] * size[1]))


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
                pixels = pixels.contiguous().pin_memory().to(device, non_blocking=True)
            worker.wait_stream(copier)
            pixels.record_stream(worker)
        yield pixels.to(device)


def collect(batches: Iterator[Tensor], rows: int, width: int = 0) -> Tensor:
    """Join batches on the CPU, without holding them twice."""
    result, done = torch.empty(0, width, device=CPU), 0
    for batch in batches:
        if not done:
            result = batch.new_empty((rows, batch.shape[1]), device=CPU)
        result[done : done + len(batch)] = batch
        done += len(batch)
    return result
