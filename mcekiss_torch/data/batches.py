"""Training rows from batches that can be read again, in any order."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.devices import CPU, default_device
from ..core.labels import JUNK, as_text, is_junk
from ..core.pairs import turns
from ..core.processes import fail_together
from .rows import Rows, checked_batch, join_shards, working_type

_CHANGED = (
    "the batches gave other rows when read again: every pass must give the same, "
    "so use no random sampler and no drop_last with shuffling"
)


def batch_rows(batches: Iterable[Sequence[Any]], anchor: Tensor, distributed: bool) -> Rows:
    """Read the labels in a first pass. With `distributed`, each process gives its own batches."""
    with fail_together(distributed):
        passes = _Passes(batches)
    like = working_type(passes.first, anchor)
    start, columns = join_shards(like, passes.columns(as_names=distributed), distributed)
    rows = Rows.of(lambda wanted: passes.read(wanted - start), like, columns, distributed)
    return replace(rows, in_order=False)


class _Passes:
    """Rows with the same id, camera and group are alike to a fit, so they are numbered in turn."""

    def __init__(self, batches: Iterable[Sequence[Any]]) -> None:
        if isinstance(batches, Iterator):
            raise ValueError(
                "fit_batches reads its batches several times, and an iterator runs only once: "
                "pass a DataLoader, a list or an object with __iter__"
            )
        self._batches, self._users_device = batches, torch.get_default_device()
        self._tables: list[dict[str, int]] = []
        # One buffer: many small arrays would pin the heap between the freed batches.
        buffer = bytearray()
        for _, codes in self._coded():
            buffer += codes.T.tobytes()
        if not buffer:
            raise ValueError("expected at least one batch of rows")
        self._sizes = [len(table) for table in self._tables]
        self._codes = np.frombuffer(buffer, np.int64).reshape(-1, len(self._sizes)).T
        self._keys, self._order = self._key(self._codes).sort(stable=True)

    def columns(self, as_names: bool) -> list[Any]:
        """Ids, cameras and groups. Codes take less memory, but only names suit other processes."""
        names = [np.array(list(table), dtype=str) for table in self._tables]
        if not as_names:
            names = [np.where(is_junk(names[0]), JUNK, np.arange(self._sizes[0]))]
            names += [np.arange(size) for size in self._sizes[1:]]
        columns = zip(self._tables, names, self._codes, strict=True)
        return [None if list(table) == [""] else own[codes] for table, own, codes in columns]

    def read(self, wanted: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        count = len(self._keys)
        places, seen = torch.full((count,), -1), torch.zeros(count + 1, dtype=torch.long)
        own = ((wanted >= 0) & (wanted < count)).nonzero()[:, 0]
        places[wanted[own]] = own
        for x, codes in self._coded():
            keys = self._key(codes)
            first = torch.searchsorted(self._keys, keys)
            turn = first + seen[first] + turns(keys)
            if (turn >= count).any() or (self._keys[turn] != keys).any():
                raise ValueError(_CHANGED)
            seen.index_add_(0, first, torch.ones_like(first))
            found = places[self._order[turn]]
            if (found >= 0).any():
                yield found[found >= 0], x[found >= 0]
        if seen.sum() != count:
            raise ValueError(_CHANGED)

    def _key(self, codes: np.ndarray) -> Tensor:
        if [len(table) for table in self._tables] != self._sizes:
            raise ValueError(_CHANGED)
        return torch.from_numpy(np.ravel_multi_index(tuple(codes), self._sizes))

    def _coded(self) -> Iterator[tuple[Tensor, np.ndarray]]:
        """Each batch's features, and its labels' codes (columns, N)."""
        for i, batch in enumerate(self._as_the_user_would()):
            if not isinstance(batch, tuple | list) or not 2 <= len(batch) <= 4:
                raise ValueError("expected batches of (features, ids[, cameras[, groups]])")
            with default_device(CPU):
                x = checked_batch(batch[0], batch[1:], f"batch {i}'s")
            columns = batch[1:]
            if not self._tables:
                self.first, self._tables = x[:0].clone(), [{} for _ in columns]
            if (x.shape[1], len(columns)) != (self.first.shape[1], len(self._tables)):
                raise ValueError(f"batch {i} has another width or other labels than the first")
            codes = [
                [table.setdefault(name, len(table)) for name in _names(column, len(x))]
                for table, column in zip(self._tables, columns, strict=True)
            ]
            yield x, np.array(codes, dtype=np.int64)

    def _as_the_user_would(self) -> Iterator[Any]:
        batches, end = iter(self._batches), object()
        while True:
            with default_device(self._users_device), torch.no_grad():
                batch = next(batches, end)
            if batch is end:
                return
            yield batch


def _names(column: Any, count: int) -> list[str]:
    """Labels as text. A column that is None is blank throughout."""
    return [""] * count if column is None else as_text(column).tolist()
