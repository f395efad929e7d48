"""Running images through a descriptor, batch by batch."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.devices import CPU, Device, default_device, pick_device
from ..core.pixels import Views
from ..core.progress import track
from ..data.images import ImageLike, as_batch, stream_images
from ..descriptors import Descriptor

#: Fewer rows than this make a slow matrix product.
LEAST_BATCH = 64


@default_device(CPU)
def extract(images: Any, descriptor: Descriptor, device: Device = None) -> Tensor:
    """Features (N, D) of paths, PIL images or tensors, on the CPU whichever device computes them.

    Threads decode while the descriptor runs.
    """
    items = as_batch(images)
    batches = map(descriptor, on_device(items, descriptor, pick_device(device)))
    return collect(batches, len(items), descriptor.width)


def on_device(
    images: Sequence[ImageLike], descriptor: Descriptor, device: torch.device
) -> Iterator[Views]:
    """Batches of pixels. On a GPU, the next batch is copied while the caller works on this one."""
    area = sum(height * width for height, width in descriptor.sizes)
    batch = max(LEAST_BATCH, (256 if device.type == "cpu" else 1024) * 128 * 48 // area)
    copier = torch.cuda.Stream(device) if device.type == "cuda" else None

    def moved(pixels: Tensor) -> Tensor:
        if copier is not None and pixels.device.type == "cpu":
            with torch.cuda.stream(copier):
                pixels = pixels.contiguous().pin_memory().to(device, non_blocking=True)
            worker = torch.cuda.current_stream(device)
            worker.wait_stream(copier)
            pixels.record_stream(worker)
        return pixels.to(device)

    batches = stream_images(images, descriptor.sizes, descriptor.least_side, batch)
    for views in track(batches, "extracting", -(-len(images) // batch)):
        yield {size: moved(pixels) for size, pixels in views.items()}


def collect(batches: Iterator[Tensor], rows: int, width: int = 0) -> Tensor:
    """Join batches on the CPU, without holding them twice."""
    result, done = torch.empty(0, width, device=CPU), 0
    for batch in batches:
        if not done:
            result = batch.new_empty((rows, batch.shape[1]), device=CPU)
        result[done : done + len(batch)] = batch
        done += len(batch)
    return result
