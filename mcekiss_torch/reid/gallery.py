"""Searching enrolled images."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ..core.devices import CPU, default_device, home
from ..core.embedding import Embedding, row_blocks
from ..core.files import PathLike, write_files
from ..core.labels import Labels, as_text, check_length, is_junk
from ..core.tensors import Matrix, as_matrix, check_finite
from ..data.images import as_batch, digests, load_images
from ..data.layouts import in_one_camera_folder, list_gallery
from ..evaluation.neighbors import nearest
from ..evaluation.thresholds import Threshold
from . import storage
from .extraction import on_device
from .model import ReIDModel


@dataclass(frozen=True)
class Match:
    """A gallery image. `path` is None for one that came from memory, `id` for an unlabelled one."""

    path: str | None
    distance: float
    id: str | None
    index: int


class SearchResult(list[Match]):
    """Matches, best first, and whether the best is close enough to name."""

    def __init__(self, matches: Iterable[Match], threshold: Threshold | None) -> None:
        super().__init__(matches)
        self.threshold = threshold

    @property
    def is_new(self) -> bool | None:
        """Whether nobody in the gallery is close enough; None if the model has no threshold."""
        if self.threshold is None:
            return None
        return self[0].distance != 0 and self[0].distance > self.threshold.value

    @property
    def identity(self) -> str | None:
        """The best match's id, or its path if it has none; None unless it is close enough."""
        best = self[0]
        return best.id or best.path or f"#{best.index}" if self.is_new is False else None

    @property
    def caveat(self) -> str | None:
        if self.threshold is None:
            return "The model has no threshold: it had too few identities to calibrate one."
        if not self.threshold.supported:
            return (
                "The training data cannot support the false-accept rate asked for in a gallery of "
                "this size, so the threshold is extrapolated. Train on more identities."
            )
        return None


class Gallery:
    """Images enrolled under a model, as it is when the gallery is made.

    `cross_camera` says that no query shares a camera with the gallery, which allows a looser
    threshold. By default that is assumed only if all images are in one folder named like a camera.
    """

    def __init__(self, model: ReIDModel, *, cross_camera: bool | None = None) -> None:
        self.model, self.cross_camera = model, cross_camera
        self.paths: list[str | None] = []
        self.ids: list[str | None] = []
        self._metric, self._fingerprint = model.metric.freeze(), model.fingerprint()
        self._device, self._calibration = model.device, model.metric.calibration
        self._digests = np.empty(0, dtype=np.int64)
        self._chunks: list[Tensor] = []
        self._rows: dict[str, int] = {}
        self._size: tuple[int, int, bool] | None = None

    def __len__(self) -> int:
        return len(self.paths)

    def __repr__(self) -> str:
        return f"Gallery({len(self):,} images)"

    @torch.no_grad()
    @default_device(CPU)
    def add(self, images: Any, ids: Labels | None = None) -> Self:
        """Enrol paths, PIL images or tensors, or a folder or CSV of them.

        In a folder, each subfolder names an identity. A path that is already enrolled is described
        again only if its pixels have changed. If any image is unreadable, none is added.
        """
        descriptor = self.model.image_descriptor()
        if isinstance(images, str | os.PathLike) and (listed := list_gallery(Path(images))):
            images, ids = listed[0], listed[1] if ids is None else ids
        items = as_batch(images)
        names = _names(ids, len(items))
        paths = [os.fspath(item) if isinstance(item, str | os.PathLike) else None for item in items]
        known = np.array(
            [self._rows.get(os.path.abspath(p), -1) if p else -1 for p in paths], dtype=int
        )
        found: list[int] = []
        vectors = []
        for pixels in on_device(items, descriptor.size, self._device):
            prints, rows = digests(pixels), known[len(found) : len(found) + len(pixels)]
            same = rows >= 0
            same[same] = self._digests[rows[same]] == prints[same]
            fresh = self._metric.gallery_vectors(descriptor(pixels[torch.from_numpy(~same)])).cpu()
            batch = fresh.new_empty((len(pixels), fresh.shape[1]))
            batch[torch.from_numpy(~same)] = fresh
            if same.any():
                batch[torch.from_numpy(same)] = self.vectors[torch.from_numpy(rows[same])].cpu()
            vectors.append(batch)
            found += prints.tolist()
        if vectors:
            self._enrol(torch.cat(vectors), paths, names, np.array(found, dtype=np.int64))
        return self

    @torch.no_grad()
    def add_features(self, features: Matrix, ids: Labels | None = None) -> Self:
        """Enrol rows (N, D) of the features that the metric was fitted on."""
        x = as_matrix(features).detach()
        check_finite(x)
        names = _names(ids, len(x))
        chunks = [
            self._metric.gallery_vectors(x[rows]).cpu()
            for rows in row_blocks(len(x), x.shape[1], 1 << 22)
        ]
        self._append(chunks, [None] * len(x), names, digests(x.float()))
        return self

    @property
    def vectors(self) -> Tensor:
        """(G, R + 1), for an inner-product index; see `FrozenMetric`."""
        if not self._chunks:
            raise ValueError("the gallery is empty: add images first")
        device = home(sum(chunk.nbytes for chunk in self._chunks), self._device)
        self._chunks = [chunk.to(device) for chunk in self._chunks]
        if len(self._chunks) > 1:
            self._chunks = [torch.cat(self._chunks)]
        return self._chunks[0]

    def search(self, query: Any, k: int = 10) -> SearchResult:
        """The k nearest to one image, or to several images of one person by their mean distance."""
        z, prints = self._embed(query)
        if not len(z):
            raise ValueError("expected at least one query image")
        mean = z.query_vectors().mean(0, keepdim=True), z.norms().mean(0, keepdim=True)
        return self._results(*mean, prints if len(z) == 1 else [None], k)[0]

    def search_each(self, queries: Any, k: int = 10) -> list[SearchResult]:
        """One search per image."""
        z, prints = self._embed(queries)
        return self._results(z.query_vectors(), z.norms(), prints, k)

    @torch.no_grad()
    def search_features(self, features: Matrix, k: int = 10) -> tuple[Tensor, Tensor]:
        """For rows (Q, D), the distances and indices of the k nearest: both (Q, k)."""
        x = as_matrix(features)
        check_finite(x)
        z = self._metric.embed(x)
        return self._nearest(z.query_vectors(), z.norms(), k)

    def threshold(self) -> Threshold | None:
        """The largest distance that names an identity in a gallery of this size."""
        if self._calibration is None or not len(self):
            return None
        if self._size is None:
            trained = int(np.isin(self._digests, self.model.train_digests).sum())
            one_camera = len(self._rows) == len(self) and in_one_camera_folder(self._rows)
            self._size = (len(set(self.ids) - {None}) + self.ids.count(None), trained, one_camera)
        identities, trained, one_camera = self._size
        apart = one_camera if self.cross_camera is None else self.cross_camera
        return self._calibration.threshold(identities, len(self), trained, apart)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the vectors, ids and absolute paths; not the images."""
        paths = [p and os.path.abspath(p) for p in self.paths]
        header = {"model": self._fingerprint, "paths": paths, "ids": self.ids}
        tensors = {"vectors": self.vectors, "digests": torch.from_numpy(self._digests)}
        write_files({Path(path): storage.pack("gallery", header, tensors)}, overwrite=overwrite)

    @classmethod
    def load(cls, path: PathLike, model: ReIDModel) -> Self:
        header, tensors = storage.unpack("gallery", path)
        gallery = cls(model)
        if header["model"] != gallery._fingerprint:
            raise ValueError(
                f"{path} was made with another model: add its images again with this one"
            )
        vectors = tensors["vectors"].to(CPU, next(model.metric.parameters()).dtype, copy=True)
        gallery._append([vectors], header["paths"], header["ids"], tensors["digests"].numpy())
        return gallery

    def _enrol(
        self,
        vectors: Tensor,
        paths: Sequence[str | None],
        ids: Sequence[str | None],
        prints: np.ndarray,
    ) -> None:
        """Update the paths that are known, and append the others once each."""
        new: dict[str | int, int] = {}
        for i, path in enumerate(paths):
            key = i if path is None else os.path.abspath(path)
            if isinstance(key, str) and key in self._rows:
                row = self._rows[key]
                self.vectors[row], self._digests[row] = vectors[i], prints[i]
                self.ids[row] = ids[i] or self.ids[row]
            else:
                new[key] = i
        rows = list(new.values())
        self._append(
            [vectors[rows]], [paths[i] for i in rows], [ids[i] for i in rows], prints[rows]
        )

    def _append(
        self,
        chunks: list[Tensor],
        paths: list[str | None],
        ids: list[str | None],
        prints: np.ndarray,
    ) -> None:
        self._rows.update((os.path.abspath(p), i) for i, p in enumerate(paths, len(self)) if p)
        self._chunks += chunks
        self.paths += paths
        self.ids += ids
        self._digests, self._size = np.concatenate([self._digests, prints]), None

    @torch.no_grad()
    @default_device(CPU)
    def _embed(self, images: Any) -> tuple[Embedding, list[int]]:
        descriptor = self.model.image_descriptor()
        pixels = load_images(images, descriptor.size)
        embedded = [
            self._metric.embed(descriptor(batch.to(self._device))) for batch in pixels.split(256)
        ]
        return Embedding(torch.cat([z.vectors for z in embedded]), embedded[0].weights), digests(
            pixels
        ).tolist()

    def _nearest(self, queries: Tensor, norms: Tensor, k: int) -> tuple[Tensor, Tensor]:
        if k < 1:
            raise ValueError(f"expected k of 1 or more, got {k}")
        products, index = nearest(queries.to(self.vectors), self.vectors, k)
        distances = norms[:, None].to(products.device) - products
        return distances if self._metric.form == "indefinite" else distances.clamp_min(0), index

    def _results(
        self, queries: Tensor, norms: Tensor, prints: Sequence[int | None], k: int
    ) -> list[SearchResult]:
        distances, index = self._nearest(queries, norms, k)
        results, threshold = [], self.threshold()
        for row, columns, digest in zip(distances.tolist(), index.tolist(), prints, strict=True):
            found = dict(zip(columns, row, strict=True))
            # The indefinite form can put others below zero, but nothing is closer than a copy.
            if digest is not None and (copies := np.flatnonzero(self._digests == digest).tolist()):
                others = {i: max(d, 0.0) for i, d in found.items() if i not in copies}
                found = dict.fromkeys(copies, 0.0) | others
            matches = [Match(self.paths[i], d, self.ids[i], i) for i, d in found.items()]
            results.append(SearchResult(matches[:k], threshold))
        return results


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
