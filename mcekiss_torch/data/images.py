"""Images of any kind, in batches of pixels."""

import hashlib
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..core.devices import CPU
from ..core.pixels import DEFAULT_SIZE, Size, Views, channels_first, draft_side, to_pixels, to_views
from .boxes import box_of, cut, file_of
from .photos import read_photo, to_rgb

#: A path, a PIL image, or a tensor or array (3, H, W) or (H, W, 3), uint8 or float in [0, 1].
ImageLike = str | os.PathLike[str] | Image.Image | Tensor | np.ndarray


def as_batch(images: Any) -> Sequence[ImageLike]:
    """One image or several, as a sequence of images."""
    is_array = isinstance(images, Tensor | np.ndarray) and images.ndim > 1
    if is_array and images.ndim != 3:
        return images
    if is_array or isinstance(images, str | os.PathLike | Image.Image):
        return [images]
    return list(images)


def load_images(images: Any, size: Size = DEFAULT_SIZE) -> Tensor:
    """Paths, PIL images or tensors -> uint8 (N, 3, *size). One error names all bad files."""
    items = as_batch(images)
    pixels = torch.empty((len(items), 3, *size), dtype=torch.uint8, device=CPU)
    start = 0
    for views in stream_images(items, [size], draft_side([size])):
        pixels[start : start + len(views[size])] = views[size]
        start += len(views[size])
    return pixels


def crops(frame: ImageLike, boxes: Any) -> list[Tensor]:
    """The parts of one image in boxes (N, 4) of x1, y1, x2, y2, in pixels, cut off at its edges."""
    corners = np.asarray(boxes.detach().cpu() if isinstance(boxes, Tensor) else boxes, float)
    if corners.size and (corners.ndim > 2 or corners.shape[-1:] != (4,)):
        raise ValueError(f"expected boxes of shape (N, 4), as x1, y1, x2, y2, got {corners.shape}")
    whole = _decode(frame)
    return [cut(whole, box, f"box {number}") for number, box in enumerate(corners.reshape(-1, 4))]


def stream_images(
    images: Sequence[ImageLike], sizes: Sequence[Size], least_side: int | None, batch: int = 256
) -> Iterator[Views]:
    """Yield batches at each size, while threads decode the next ones.

    With `least_side`, a JPEG that is far larger than that is decoded only in part.
    After the first unreadable image nothing more is yielded, and the rest are only checked.
    """
    if isinstance(images, Tensor | np.ndarray):
        for start in range(0, len(images), batch):
            yield to_views(images[start : start + batch], sizes)
        return
    problems: list[str] = []
    for pieces in _decoded(images, sizes, least_side, batch):
        problems += [problem for _, found in pieces for problem in found]
        if not problems:
            yield {size: torch.cat([views[size] for views, _ in pieces]) for size in sizes}
    if problems:
        raise ValueError(f"cannot read {len(problems)} image(s): {'; '.join(problems)}")


def digests(rows: Tensor) -> np.ndarray:
    """A 64-bit fingerprint of each image's pixels or row's values, whatever file held them."""
    data = rows.detach().cpu().contiguous().numpy()
    return np.frombuffer(b"".join(hashlib.sha256(row).digest()[:8] for row in data), "<i8").copy()


Piece = tuple[Views, list[str]]


def _decoded(
    images: Sequence[ImageLike], sizes: Sequence[Size], least_side: int | None, batch: int
) -> Iterator[list[Piece]]:
    threads = min(torch.get_num_threads(), 8)
    step = -(-min(batch, max(len(images), 1)) // threads)
    pending: deque[list[Future[Piece]]] = deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for start in range(0, len(images), batch):
            chunk = images[start : start + batch]
            shares = [chunk[i : i + step] for i in range(0, len(chunk), step)]
            pending.append([pool.submit(_decode_all, x, sizes, least_side) for x in shares])
            if len(pending) > 1:
                yield [future.result() for future in pending.popleft()]
        for futures in pending:
            yield [future.result() for future in futures]
    finally:
        pool.shutdown(cancel_futures=True)


def _decode_all(
    images: Sequence[ImageLike], sizes: Sequence[Size], least_side: int | None
) -> Piece:
    views = {s: torch.empty((len(images), 3, *s), dtype=torch.uint8, device=CPU) for s in sizes}
    # A frame's boxes usually follow each other.
    problems, read = [], lru_cache(1)(read_photo)
    for i, image in enumerate(images):
        try:
            original = _decode(image, least_side, read)
        except (OSError, ValueError) as error:
            problems.append(f"{image} ({error})")
        else:
            for size, pixels in views.items():
                pixels[i] = to_pixels(original[None], size)[0]
    return views, problems


def _decode(
    image: ImageLike, least_side: int | None = None, read: Callable[..., np.ndarray] = read_photo
) -> Tensor:
    if isinstance(image, Tensor | np.ndarray):
        return channels_first(image)
    if isinstance(image, Image.Image):
        return channels_first(to_rgb(image))
    if (box := box_of(image)) is None:
        return channels_first(read(file_of(image), least_side))
    return cut(channels_first(read(file_of(image))), box)
