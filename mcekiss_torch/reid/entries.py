"""What a gallery holds, and its file. Nothing here needs the model."""

import json
import os
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Self

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from ..core.devices import CPU, home
from ..core.embedding import row_blocks
from ..core.files import PathLike, write_files
from ..core.labels import Labels, as_text, is_junk, name_some
from ..data.boxes import box_of, file_of, is_there
from . import storage

#: Vectors lie in blocks of at most so many numbers, and a change copies only its own block.
BLOCK = 1 << 24


class Entries:
    """A vector, an absolute path or None, an id or None and a digest per row.

    `model` is the fingerprint of the model that made the vectors.
    """

    def __init__(self, model: str, cross_camera: bool | None = None) -> None:
        self.model, self.cross_camera, self.device = model, cross_camera, CPU
        self.blocks: list[Tensor] = []
        self.paths: list[str | None] = []
        self.ids: list[str | None] = []
        self.digests = np.empty(0, dtype=np.int64)
        #: Each row's identity as a number. A row without an id has one of its own.
        self.identities = np.empty(0, dtype=np.int64)
        self.row_of_path: dict[str, int] = {}
        self._numbers: dict[str | int, int] = {}
        #: The checksum that each file had when it was last read or written.
        self._seen: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self.paths)

    def append(
        self,
        vectors: Iterable[Tensor],
        paths: Sequence[str | None],
        ids: Sequence[str | None],
        digests: np.ndarray,
    ) -> None:
        for block in (x[rows] for x in vectors for rows in row_blocks(len(x), x.shape[1], BLOCK)):
            while self.blocks and _should_join(self.blocks[-1], block):
                block = torch.cat([self.blocks.pop().to(block.device), block])
            self.blocks.append(block)
        self.place(self.device)
        self.digests = np.concatenate([self.digests, digests])
        self._label(paths, ids)

    def place(self, device: torch.device, dtype: torch.dtype | None = None) -> None:
        """Search on this device, as long as the vectors fit there."""
        self.device, where = device, home(sum(block.nbytes for block in self.blocks), device)
        self.blocks = [
            block.to(where, dtype if block.is_floating_point() else None) for block in self.blocks
        ]

    def vector(self, row: int) -> Tensor:
        """A view of one row's vector."""
        for block in self.blocks:
            if row < len(block):
                break
            row -= len(block)
        return block[row]

    def relabel(self, paths: Sequence[str | None], ids: Sequence[str | None]) -> None:
        self.paths, self.ids, self.identities = [], [], self.identities[:0]
        self.row_of_path, self._numbers = {}, {}
        self._label(paths, ids)

    def drop(self, rows: Iterable[int]) -> int:
        """Remove these rows, and say how many they were."""
        kept = np.ones(len(self), dtype=bool)
        kept[list(rows)] = False
        if not kept.all():
            masks = torch.from_numpy(kept).split([len(block) for block in self.blocks])
            pieces = zip(self.blocks, masks, strict=True)
            self.blocks = [x if mask.all() else x[mask] for x, mask in pieces if mask.any()]
            self.digests, left = self.digests[kept], np.flatnonzero(kept).tolist()
            self.relabel([self.paths[i] for i in left], [self.ids[i] for i in left])
        return len(kept) - len(self)

    def remove(self, ids: Labels = (), paths: Iterable[PathLike] | PathLike = ()) -> int:
        """Remove identities, and images or folders of them. Each must be there, or none goes."""
        ids = as_text([ids] if isinstance(ids, str | int) else list(ids)).tolist()
        paths = [paths] if isinstance(paths, str | os.PathLike) else paths
        rows, present = {os.fspath(path): self.rows_below(path) for path in paths}, self._numbers
        absent = [i for i in ids if i not in present] + [p for p, own in rows.items() if not own]
        if absent:
            raise ValueError(f"the gallery does not hold {name_some(absent)}; nothing was removed")
        named = np.flatnonzero(np.isin(self.identities, [self._numbers[i] for i in ids])).tolist()
        return self.drop([*named, *(row for own in rows.values() for row in own)])

    def rename(self, old: str | int, new: str | int) -> None:
        before, after = as_text(np.array([old, new], dtype=object)).tolist()
        if before not in self.ids:
            raise ValueError(f"the gallery does not hold {before}")
        if is_junk([after])[0]:
            raise ValueError(f"the id {after!r} names nobody: choose another")
        self.relabel(self.paths, [after if name == before else name for name in self.ids])

    def rows_below(self, place: PathLike) -> list[int]:
        """The rows of this file and its boxes, or of all in this folder, however it is spelled."""
        place = os.path.abspath(place)

        @cache
        def inside(path: str) -> bool:
            parent = os.path.dirname(path)
            return same_file(path, place) or (parent != path and inside(parent))

        if os.path.isdir(place):
            return [row for path, row in self.row_of_path.items() if inside(os.path.dirname(path))]
        name, below = os.path.basename(place).casefold(), place + os.sep
        return [
            row
            for path, row in self.row_of_path.items()
            if path.startswith(below)
            or any(
                p.casefold().endswith(name) and same_file(p, place) for p in {path, file_of(path)}
            )
        ]

    def save(self, path: PathLike, overwrite: bool) -> None:
        """Refuses to replace a model, or a gallery that another writer has changed meanwhile."""
        real = Path(os.path.realpath(path))
        header = {
            "model": self.model,
            "folder": str(real.parent),
            "cross_camera": self.cross_camera,
        }
        # A safetensors header is limited to 100 MB, so the names are a tensor.
        names = bytearray(json.dumps({"paths": self.paths, "ids": self.ids}).encode())
        tensors = {f"vectors.{i}": block for i, block in enumerate(self.blocks)}
        tensors["names"] = torch.frombuffer(names, dtype=torch.uint8)
        tensors["digests"] = torch.from_numpy(self.digests)
        content = storage.writer("gallery", header, tensors)
        real.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(real.with_name(f".{real.name}.lock")):
            there = storage.envelope_of(real)
            if there.get("kind") == "model":
                raise ValueError(f"{path} is a model: save the gallery under another name")
            if there and self._seen.get(str(real), there["checksum"]) != there["checksum"]:
                raise ValueError(
                    f"{path} was changed by another writer after it was loaded, and is left as it "
                    "is: load it again and repeat your changes"
                )
            write_files({Path(path): content}, overwrite=overwrite)
            self._seen[str(real)] = storage.envelope_of(real)["checksum"]

    @classmethod
    def load(cls, path: PathLike) -> Self:
        header, tensors = storage.unpack("gallery", path)
        real, digests = os.path.realpath(path), tensors.pop("digests").numpy()
        # Version 1 has the names in its header, and one block.
        names = json.loads(tensors.pop("names").numpy().tobytes()) if "names" in tensors else header
        order = sorted(tensors, key=lambda name: (len(name), name))
        counts = {len(names["paths"]), len(names["ids"]), sum(map(len, tensors.values()))}
        if counts != {len(digests)}:
            raise ValueError(f"{path} is damaged: its counts of vectors and of names disagree")
        entries, folder = cls(header["model"], header.get("cross_camera")), os.path.dirname(real)
        paths = _relocated(names["paths"], header.get("folder", folder), folder)
        entries.append((tensors.pop(name) for name in order), paths, names["ids"], digests)
        entries._seen[real] = header["checksum"]
        return entries

    def _label(self, paths: Sequence[str | None], ids: Sequence[str | None]) -> None:
        numbers, start = self._numbers, len(self)
        keys = (name or row for row, name in enumerate(ids, start))
        added = np.array([numbers.setdefault(key, len(numbers)) for key in keys], dtype=np.int64)
        self.identities = np.concatenate([self.identities, added])
        self.row_of_path.update((path, row) for row, path in enumerate(paths, start) if path)
        self.paths += paths
        self.ids += ids


def _should_join(earlier: Tensor, later: Tensor) -> bool:
    """Many small blocks would slow a search. Joining only like sizes copies a row a few times."""
    return len(earlier) < 2 * len(later) and earlier.numel() + later.numel() <= BLOCK


def same_file(a: str, b: str) -> bool:
    """Whether two paths name one file, or one box in it."""
    comparable = box_of(a) == box_of(b) and is_there(a) and is_there(b)
    return a == b or (comparable and os.path.samefile(file_of(a), file_of(b)))


def _relocated(paths: list[str | None], before: str, now: str) -> list[str | None]:
    """Paths of a gallery file that has changed its folder: each has moved with it, or stayed."""

    @cache
    def missing(folder: str) -> int:
        parent = os.path.dirname(folder)
        return 0 if parent == folder or os.path.isdir(folder) else 1 + missing(parent)

    @cache
    def found(folder: str) -> str:
        if os.path.splitdrive(folder)[0] != os.path.splitdrive(before)[0]:
            return folder
        moved = os.path.normpath(os.path.join(now, os.path.relpath(folder, before)))
        return min(moved, folder, key=missing)

    def relocated(path: str) -> str:
        folder, name = os.path.split(path)
        moved = os.path.join(found(folder), name)
        return path if not is_there(moved) and is_there(path) else moved

    return paths if before == now else [path and relocated(path) for path in paths]
