"""Enrolling images, and searching them."""

import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ..core.devices import CPU, default_device
from ..core.embedding import Embedding, row_blocks
from ..core.files import PathLike
from ..core.labels import Labels, as_text, check_length, is_junk
from ..core.tensors import Matrix, as_matrix, check_finite
from ..data.boxes import is_there
from ..data.dataset import ReIDData
from ..data.images import as_batch, digests
from ..data.layouts import in_one_camera_folder
from ..data.loading import is_listing, read_records, reported
from ..evaluation.neighbors import nearest
from ..evaluation.verdicts import Judge
from ..fitting import MCEKISS
from ..metric.version1 import Thresholds
from .answers import SearchResult
from .codes import block_products, decode, encode
from .entries import BLOCK, Entries, same_file
from .extraction import on_device
from .model import ReIDModel
from .searching import answer, judge_of


class Gallery:
    """Images enrolled under a model as it is now, or feature rows under a metric.

    Threads may share one. `cross_camera` matters only to a version-1 model: it says that no query
    shares a camera with the gallery, which allows a looser threshold.
    """

    def __init__(self, model: ReIDModel | MCEKISS, *, cross_camera: bool | None = None) -> None:
        self.model = ReIDModel(None, model) if isinstance(model, MCEKISS) else model
        self._metric, self._calibration = self.model.metric.freeze(), self.model.metric.calibration
        self._entries = Entries(self.model.fingerprint(), cross_camera)
        self._entries.place(self.model.device)
        # Held while the entries are read or changed, but not while images are described.
        self._lock = threading.RLock()

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return f"Gallery({len(self):,} images)"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    @property
    def paths(self) -> list[str | None]:
        return self._entries.paths

    @property
    def ids(self) -> list[str | None]:
        return self._entries.ids

    @property
    def cross_camera(self) -> bool | None:
        return self._entries.cross_camera

    @cross_camera.setter
    def cross_camera(self, value: bool | None) -> None:
        self._entries.cross_camera = value

    @property
    def vectors(self) -> Tensor:
        """A copy of them all, (G, R + 1), for an inner-product index; see `FrozenMetric`."""
        with self._lock:
            return torch.cat([decode(block) for block in self._searchable().blocks])

    @torch.no_grad()
    @default_device(CPU)
    def add(self, images: Any, ids: Labels | None = None) -> Self:
        """Enrol paths, PIL images or tensors, or a folder or CSV of them; under a metric, rows.

        A folder or a CSV gets the ids that `load_data` reads, whose result will do too. What is no
        longer in a folder is removed. Only pixels that are not yet enrolled are described. If any
        image is unreadable, nothing changes.
        """
        if self._are_rows(images):
            return self.add_features(images, ids)
        descriptor, folder = self.model.image_descriptor(), None
        if isinstance(images, str | os.PathLike) and is_listing(images):
            images = reported(read_records(Path(images)))
        if isinstance(data := images, ReIDData):
            folder = os.path.abspath(data.source) if os.path.isdir(data.source) else None
            images = data.pixels if data.paths is None else data.paths.tolist()
            ids = np.where(data.people, data.ids, "") if ids is None else ids
        items = as_batch(images)
        names = _names(ids, len(items))
        paths = [os.path.abspath(x) if isinstance(x, str | os.PathLike) else None for x in items]
        vectors: list[Tensor] = []
        found: list[int] = []
        for views in on_device(items, descriptor, self._entries.device):
            prints = digests(views[descriptor.size]).tolist()
            with self._lock:
                rows = self._rows_of(prints)
                known = {
                    d: self._entries.vector(own[0]).to(CPU, copy=True) for d, own in rows.items()
                }
            if fresh := [i for i, digest in enumerate(prints) if digest not in known]:
                features = descriptor({size: pixels[fresh] for size, pixels in views.items()})
                described = self._stored(features)
                known.update(zip((prints[i] for i in fresh), described, strict=True))
            vectors += [known[digest] for digest in prints]
            found += prints
        with self._lock:
            self._enrol(vectors, paths, names, found, folder)
        return self

    @torch.no_grad()
    @default_device(CPU)
    def add_features(self, features: Matrix, ids: Labels | None = None) -> Self:
        """Enrol rows (N, D) of the features that the metric was fitted on."""
        x = _checked(features)
        names, blocks = _names(ids, len(x)), row_blocks(len(x), x.shape[1], BLOCK // 2)
        vectors = [self._stored(x[rows]) for rows in blocks]
        prints = digests(x.float())
        with self._lock:
            self._entries.append(vectors, [None] * len(x), names, prints)
        return self

    def remove(self, ids: Labels = (), paths: Iterable[PathLike] | PathLike = ()) -> Self:
        """Remove identities, and images or folders of them. Each must be there, or none goes."""
        with self._lock:
            self._entries.remove(ids, paths)
        return self

    def rename(self, old: str | int, new: str | int) -> Self:
        """Give an identity another id. If that is taken, the two become one."""
        with self._lock:
            self._entries.rename(old, new)
        return self

    @torch.no_grad()
    @default_device(CPU)
    def search(self, query: Any, k: int = 10) -> SearchResult:
        """The k nearest to one image, or to several images of one person by their mean distance."""
        batches = [(z.query_vectors(), z.norms(), prints) for z, prints in self._embedded(query)]
        if not batches:
            raise ValueError("expected at least one query image")
        vectors, norms, prints = zip(*batches, strict=True)
        single = prints[0] if sum(map(len, prints)) == 1 else [None]
        means = torch.cat(vectors).mean(0, keepdim=True), torch.cat(norms).mean(0, keepdim=True)
        return self._answer(*means, single, k)[0]

    @torch.no_grad()
    @default_device(CPU)
    def search_each(self, queries: Any, k: int = 10) -> list[SearchResult]:
        """One search per image."""
        return [
            result
            for z, prints in self._embedded(queries)
            for result in self._answer(z.query_vectors(), z.norms(), prints, k)
        ]

    @torch.no_grad()
    def search_features(self, features: Matrix, k: int = 10) -> tuple[Tensor, Tensor]:
        """For rows (Q, D), the distances and indices of the k nearest: both (Q, k)."""
        z = self._metric.embed(_checked(features))
        with self._lock:
            products, index = nearest(
                z.query_vectors(), self._searchable(k).blocks, k, block_products
            )
        distances = z.norms()[:, None].to(products.device) - products
        return distances.clamp_min(0) if z.weights is z.offsets is None else distances, index

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the vectors, ids and paths; not the images."""
        with self._lock:
            self._entries.save(path, overwrite)

    @classmethod
    @default_device(CPU)
    def load(cls, path: PathLike, model: ReIDModel | MCEKISS) -> Self:
        gallery, entries = cls(model), Entries.load(path)
        if entries.model != gallery._entries.model:
            raise ValueError(
                f"{path} was made with another model: add its images again with this one"
            )
        entries.place(gallery.model.device, next(gallery.model.metric.parameters()).dtype)
        gallery._entries = entries
        return gallery

    def judge(self) -> Judge:
        """What gives this gallery's verdicts."""
        entries, known, apart = self._entries, self.model.train_digests, self.cross_camera
        if apart is None and isinstance(self._calibration, Thresholds):
            apart = None not in entries.paths and in_one_camera_folder(entries.row_of_path)
        trained = _count_known(entries.digests, known) if len(known) else None
        identities = int(entries.identities.max()) + 1
        return judge_of(self._calibration, identities, len(entries), trained, bool(apart))

    def _enrol(
        self,
        vectors: Sequence[Tensor],
        paths: Sequence[str | None],
        ids: Sequence[str | None],
        prints: Sequence[int],
        folder: str | None,
    ) -> None:
        """Update the rows of files that are enrolled, append the rest, and drop what has gone."""
        entries, twins = self._entries, self._rows_of(prints)
        # The last mention of a file counts, and a row is updated by one file alone.
        places = list({path or i: i for i, path in enumerate(paths)}.values())
        rows = {entries.row_of_path[p]: i for i in places if (p := paths[i]) in entries.row_of_path}
        labels, new = {r: (paths[i], ids[i] or entries.ids[r]) for r, i in rows.items()}, []
        for i in sorted(set(places) - set(rows.values())):
            free = (row for row in twins.get(prints[i], ()) if row not in rows)
            row = next((row for row in free if _has_become(entries.paths[row], paths[i])), None)
            if row is None:
                new.append(i)
            else:
                rows[row], labels[row] = (
                    i,
                    (paths[i], ids[i] or (None if folder else entries.ids[row])),
                )
        for row, i in rows.items():
            entries.vector(row).copy_(vectors[i])
            entries.digests[row] = prints[i]
        if any(label != (entries.paths[row], entries.ids[row]) for row, label in labels.items()):
            old = enumerate(zip(entries.paths, entries.ids, strict=True))
            entries.relabel(*zip(*(labels.get(row, label) for row, label in old), strict=True))
        if folder is not None:
            entries.drop(set(entries.rows_below(folder)) - set(rows))
        pieces = row_blocks(len(new), len(vectors[0]), BLOCK) if new else []
        blocks = (torch.stack([vectors[i] for i in new[piece]]) for piece in pieces)
        added = np.array([prints[i] for i in new], dtype=np.int64)
        entries.append(blocks, [paths[i] for i in new], [ids[i] for i in new], added)

    def _stored(self, features: Tensor) -> Tensor:
        vectors = self._metric.gallery_vectors(features)
        return (vectors if self._metric.columns is None else encode(vectors)).cpu()

    def _rows_of(self, prints: Sequence[int]) -> dict[int, list[int]]:
        """The rows that hold each of these digests."""
        rows: dict[int, list[int]] = {}
        for row in np.flatnonzero(np.isin(self._entries.digests, prints)).tolist():
            rows.setdefault(int(self._entries.digests[row]), []).append(row)
        return rows

    def _are_rows(self, items: Any) -> bool:
        return self.model.descriptor is None and isinstance(items, Tensor | np.ndarray)

    def _embedded(self, queries: Any) -> Iterator[tuple[Embedding, list[int]]]:
        """Batches of queries, and their digests."""
        if self._are_rows(queries):
            x = _checked(queries)
            for rows in row_blocks(len(x), x.shape[1], BLOCK // 2):
                yield self._metric.embed(x[rows]), digests(x[rows].float()).tolist()
            return
        descriptor = self.model.image_descriptor()
        for views in on_device(as_batch(queries), descriptor, self._entries.device):
            yield self._metric.embed(descriptor(views)), digests(views[descriptor.size]).tolist()

    def _searchable(self, k: int = 1) -> Entries:
        if k < 1:
            raise ValueError(f"expected k of 1 or more, got {k}")
        if not len(self):
            raise ValueError("the gallery is empty: add images first")
        return self._entries

    def _answer(
        self, queries: Tensor, norms: Tensor, prints: Sequence[int | None], k: int
    ) -> list[SearchResult]:
        with self._lock:
            return list(answer(self._searchable(k), self.judge(), queries, norms, prints, k))


def _count_known(prints: np.ndarray, known: np.ndarray) -> int:
    """`known` is sorted, and far shorter than a large gallery."""
    return int((known.take(known.searchsorted(prints), mode="clip") == prints).sum())


def _has_become(before: str | None, now: str | None) -> bool:
    """Whether a file with an enrolled one's pixels is that file, moved or spelled otherwise."""
    return bool(before and now and (not is_there(before) or same_file(before, now)))


def _checked(features: Matrix) -> Tensor:
    x = as_matrix(features[None] if getattr(features, "ndim", 2) == 1 else features).detach()
    check_finite(x)
    return x


def _names(ids: Labels | None, count: int) -> list[str | None]:
    """Ids as text, and None for those that name nobody. One id alone stands for every image."""
    if ids is None:
        return [None] * count
    ids = [ids] * count if isinstance(ids, str | int) else ids
    check_length(ids, count, "ids")
    return [
        None if junk else name
        for name, junk in zip(as_text(ids).tolist(), is_junk(ids), strict=True)
    ]
