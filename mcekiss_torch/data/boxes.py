"""Boxes in frames. A path names one as the W3C's media fragments do: frame.jpg#xywh=4,0,32,96."""

import os
import re
from typing import Any

import numpy as np
from torch import Tensor

from ..core.files import PathLike

_FRAGMENT = re.compile(r"#xywh=(\d+),(\d+),(\d+),(\d+)$")


def with_box(file: str, corners: Any) -> str:
    """The path of the box x1, y1, x2, y2 in this file."""
    x1, y1, x2, y2 = (max(0, round(float(value))) for value in corners)
    if not (x1 < x2 and y1 < y2):
        raise ValueError(f"the box from ({x1}, {y1}) to ({x2}, {y2}) has no area")
    return f"{file}#xywh={x1},{y1},{x2 - x1},{y2 - y1}"


def file_of(path: PathLike) -> str:
    return _FRAGMENT.sub("", os.fspath(path))


def box_of(path: PathLike) -> tuple[int, int, int, int] | None:
    """The x1, y1, x2, y2 that a path names, if it names a box."""
    if not (match := _FRAGMENT.search(os.fspath(path))):
        return None
    x, y, width, height = map(int, match.groups())
    return x, y, x + width, y + height


def is_there(path: PathLike) -> bool:
    return os.path.exists(file_of(path))


def cut(frame: Tensor, corners: Any, name: str = "the box") -> Tensor:
    """The part of (3, H, W) within x1, y1, x2, y2, cut off at its edges."""
    box, (height, width) = np.asarray(corners, float), frame.shape[-2:]
    x1, y1, x2, y2 = box.round().clip(0, [width, height] * 2)
    if not (x1 < x2 and y1 < y2):
        raise ValueError(
            f"{name}, {box.tolist()}, has no area in a frame {width} wide and {height} high: "
            "expected x1, y1, x2, y2 in pixels"
        )
    return frame[..., int(y1) : int(y2), int(x1) : int(x2)]
