"""Ids, cameras and groups of any type, as integer codes."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

#: A tensor, an array or a sequence of numbers or text, one entry per row.
Labels = Any

JUNK = -1
#: How tables spell a missing value. Nan and Na are people.
_BLANK = re.compile(r"(?i:none|null|#?n/a|<na>|#[a-z/0]+[!?])|nan|NaN|NAN|NaT|NA|na|\?*|-")
#: Like a blank one, these ids name nobody. Such rows are never trained on, matched or ranked.
_NOBODY = re.compile(r"-1(\.0*)?|unknown", re.IGNORECASE)


def as_text(labels: Labels, name: str = "ids") -> np.ndarray:
    """Labels as strings, so that 7, 7.0 and "7" are one label and "007" is another."""
    values = _as_array(labels, name)
    if values.dtype.kind in "fO":
        return np.array([_text(value) for value in values.tolist()], dtype=str)
    return np.char.strip(values.astype(str))


def is_blank(text: str) -> bool:
    return bool(_BLANK.fullmatch(text))


def blanked(labels: np.ndarray) -> np.ndarray:
    """Text in which every missing value is ""."""
    missing = [name for name in np.unique(labels).tolist() if is_blank(name)]
    return np.where(np.isin(labels, missing), "", labels)


def is_junk(ids: Labels) -> np.ndarray:
    names, inverse = np.unique(as_text(ids), return_inverse=True)
    junk = [is_blank(name) or bool(_NOBODY.fullmatch(name)) for name in names.tolist()]
    return np.array(junk, dtype=bool)[inverse]


def encode(*columns: Labels, name: str = "ids", junk: bool = False) -> list[Tensor]:
    """One mapping of labels to 0, 1, ... for all the columns, in order of first appearance.

    The codes do not depend on the labels' values, so nothing derived from them does. With `junk`,
    ids that name nobody become -1.
    """
    arrays = [_as_array(column, name) for column in columns]
    if not all(array.dtype.kind == "i" for array in arrays):
        arrays = [as_text(array, name) for array in arrays]
    names, first, inverse = np.unique(np.concatenate(arrays), True, True)
    real = np.ones(len(names), dtype=bool)
    if junk:
        real = names != JUNK if names.dtype.kind == "i" else ~is_junk(names)
    table = np.full(len(names), JUNK)
    table[real] = first[real].argsort().argsort()
    return list(torch.from_numpy(table[inverse]).split([len(array) for array in arrays]))


def check_length(labels: Labels | None, rows: int, name: str) -> None:
    if labels is not None and len(labels) != rows:
        raise ValueError(f"expected {rows} {name}, one per row, got {len(labels)}")


def name_some(items: Sequence[Any], limit: int = 10) -> str:
    """The first few items, for an error message."""
    more = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(str(item) for item in items[:limit]) + more


def _as_array(labels: Labels, name: str) -> np.ndarray:
    values = labels.detach().cpu().numpy() if isinstance(labels, Tensor) else np.asarray(labels)
    if values.ndim != 1:
        raise ValueError(f"expected {name} of shape (N,), got {values.shape}")
    return values


def _text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value.decode() if isinstance(value, bytes) else str(value).strip()
