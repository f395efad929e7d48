"""The one way that an image tensor becomes 8-bit pixels of the working size."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

Size = tuple[int, int]
DEFAULT_SIZE: Size = (128, 48)
#: The same images at several sizes, each resized from the original: uint8 (B, 3, *size).
Views = dict[Size, Tensor]
#: A large JPEG keeps so many times the longest side that is wanted, and the resizing does the rest.
DRAFT_MARGIN = 2


def draft_side(sizes: Sequence[Size]) -> int:
    """The least that a JPEG's sides are decoded at, for views of these sizes."""
    return DRAFT_MARGIN * max(map(max, sizes))


def channels_first(images: Tensor | np.ndarray) -> Tensor:
    """One image or a batch as a tensor (..., 3, H, W), also from OpenCV's (..., H, W, 3)."""
    is_array = not isinstance(images, Tensor)
    x = (
        images
        if isinstance(images, Tensor)
        else torch.from_numpy(np.require(images, None, ["C", "W"]))
    )
    last = x.ndim > 2 and x.shape[-1] == 3 and (is_array or x.shape[-3] != 3)
    return x.movedim(-1, -3) if last else x


def to_views(images: Tensor | np.ndarray, sizes: Sequence[Size]) -> Views:
    x = channels_first(images)
    return {size: to_pixels(x, size) for size in sizes}


def to_pixels(images: Tensor, size: Size) -> Tensor:
    """(B, 3, H, W) RGB, uint8 or float in [0, 1] -> uint8 (B, 3, *size).

    Floats are rounded to 8 bits first, so an image gives the same pixels in either type.
    """
    if images.ndim != 4 or images.shape[1] != 3 or 0 in images.shape[2:]:
        raise ValueError(f"expected RGB images of shape (B, 3, H, W), got {tuple(images.shape)}")
    if images.is_floating_point():
        images = _quantize(images)
    elif images.dtype != torch.uint8:
        raise ValueError(f"expected uint8 images or floats in [0, 1], got {images.dtype}")
    if images.shape[2:] == size:
        return images
    # CUDA's kernel gives other pixels, so other digests, and refuses large images.
    source = images.cpu() if images.is_cuda else images
    return F.interpolate(source, size, mode="bicubic", antialias=True).to(images.device)


def _quantize(images: Tensor) -> Tensor:
    if images.numel():
        low, high = torch.stack(images.detach().aminmax()).tolist()
        if not -0.01 <= low <= high <= 1.01:
            raise ValueError(
                f"expected float images in [0, 1], got values from {low:.3g} to {high:.3g}: "
                "pass them without mean and deviation scaling, or as uint8"
            )
    return (images.detach().float() * 255).round_().clamp_(0, 255).byte()
