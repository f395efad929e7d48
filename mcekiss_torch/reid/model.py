"""A descriptor and a metric together, and their file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ..core.devices import CPU, Device, default_device, home, pick_device
from ..core.embedding import Embedding
from ..core.files import PathLike, write_files
from ..core.fingerprints import fingerprint
from ..core.names import DEFAULT_FALSE_ACCEPT_RATE, MODEL_FILE
from ..data.dataset import ReIDData
from ..data.images import as_batch, crops
from ..descriptors import Descriptor, Features, make_descriptor
from ..descriptors.saved import files_of, header_of, restore
from ..evaluation.grouping import group
from ..fitting import MCEKISS
from ..metric import FrozenMetric
from . import storage
from .extraction import collect, on_device
from .source import Source

NETWORKS = "networks/"
#: A group may take in about one stranger's photo of them all, and no more than this share.
LOOSEST_LINK = 0.02


class ReIDModel:
    """Images in, distances out: a descriptor, a fitted metric and its calibration.

    It records the ids and the fingerprints of the images that it was trained on, so that `score`
    can leave them out. A model that was fitted on a feature file has no descriptor.
    """

    def __init__(
        self,
        descriptor: Descriptor | None,
        metric: MCEKISS,
        train_ids: Sequence[str] = (),
        train_digests: np.ndarray | Sequence[int] = (),
    ) -> None:
        self.descriptor, self.metric = descriptor, metric
        self.train_ids = sorted(set(map(str, train_ids)))
        self.train_digests = np.unique(np.asarray(train_digests, dtype=np.int64))
        self._frozen: tuple[object, FrozenMetric] | None = None

    @classmethod
    @default_device(CPU)
    def fit(
        cls,
        data: ReIDData,
        features: Features = "default",
        *,
        size: Sequence[int] | None = None,
        false_accept_rate: float = DEFAULT_FALSE_ACCEPT_RATE,
        unlabelled: bool = False,
        device: Device = None,
        **options: Any,
    ) -> Self:
        """Fit on the data's training part, or on all of it if it has no split. Nothing is scored.

        With `unlabelled`, its ids are not used. Further options are `MCEKISS`'s.
        """
        rows = np.flatnonzero(
            (data.people | unlabelled) & (data.roles is None or data.roles == "train")
        )
        descriptor = None if data.features is not None else make_descriptor(features, size)
        metric = MCEKISS(parts=data.parts if descriptor is None else descriptor.parts, **options)
        source = Source(data, descriptor, rows, pick_device(device))
        source.fit([metric], rows, false_accept_rate, unlabelled)
        named = rows[data.people[rows]]
        return cls(descriptor, metric, data.ids[named].tolist(), source.digests[rows])

    @property
    def device(self) -> torch.device:
        return next(self.metric.parameters()).device

    def to(self, device: Device) -> Self:
        self.metric.to(pick_device(device))
        return self

    def image_descriptor(self) -> Descriptor:
        if self.descriptor is None:
            raise ValueError(
                "this model was fitted on a feature file, so it takes features, not images"
            )
        return self.descriptor

    def embed(self, images: Any, boxes: Any = None, *, bgr: bool = False) -> Embedding:
        """Paths, PIL images, tensors or arrays (H, W, 3), projected batch by batch.

        With `boxes` (N, 4) of x1, y1, x2, y2, `images` is one frame, and each box gives a row.
        `bgr` says that the channels are in OpenCV's order.
        """
        items = as_batch(images) if boxes is None else crops(images, boxes)
        return self._embed(items, self._freeze(), bgr)

    @torch.no_grad()
    @default_device(CPU)
    def _embed(self, items: Sequence[Any], metric: FrozenMetric, bgr: bool = False) -> Embedding:
        descriptor = self.image_descriptor()
        empty = metric.embed(torch.empty(0, descriptor.width, device=CPU))
        batches = on_device(items, descriptor, self.device)
        if bgr:
            batches = ({size: x.flip(1) for size, x in views.items()} for views in batches)
        vectors = collect((metric.embed(descriptor(x)).packed() for x in batches), len(items))
        found = Embedding.unpack(vectors, empty) if len(items) else empty
        return found.to(home(vectors.nbytes, self.device))

    def distances(self, query: Any, gallery: Any) -> Tensor:
        """What a search ranks by, from each query image to each gallery image: (Q, G)."""
        z = self._embed([*(query := as_batch(query)), *as_batch(gallery)], self.metric.freeze())
        return z[: len(query)].distances(z[len(query) :])

    def group(self, images: Any) -> Tensor:
        """Sort images into individuals: a number per image (N,), equal for those that seem one."""
        items = as_batch(images)
        limit = self.metric.gate(min(1 / (len(items) + 1), LOOSEST_LINK), extrapolate=True)
        return group(self._embed(items, self.metric.freeze()), limit)

    def fingerprint(self) -> str:
        """Equal for models that give equal vectors."""
        tensors = {k: v for k, v in self.metric.state_dict().items() if k != "_extra_state"}
        return fingerprint(
            {
                f"{self._descriptor_header()} {self.metric.form}": torch.empty(0, device=CPU),
                **tensors,
            }
        )

    def to_bytes(self) -> bytes:
        header = {"descriptor": self._descriptor_header(), "train_ids": self.train_ids}
        tensors = {f"metric.{name}": value for name, value in self.metric.state_dict().items()}
        for name, file in (files_of(self.descriptor) if self.descriptor else {}).items():
            tensors[NETWORKS + name] = torch.frombuffer(bytearray(file), dtype=torch.uint8)
        return storage.pack(
            "model", header, {**tensors, "train_digests": torch.from_numpy(self.train_digests)}
        )

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        write_files({Path(path): self.to_bytes()}, overwrite=overwrite)

    @classmethod
    def load(
        cls, path: PathLike, features: Features | None = None, *, device: Device = None
    ) -> Self:
        """Read a model file, or a run's. `features` is needed only for a module of your own."""
        path = Path(path, MODEL_FILE) if Path(path).is_dir() else path
        header, tensors = storage.unpack("model", path)
        carried = [name for name in tensors if name.startswith(NETWORKS)]
        files = {name[len(NETWORKS) :]: tensors.pop(name).numpy().tobytes() for name in carried}
        try:
            descriptor = header["descriptor"] and restore(header["descriptor"], files, features)
        except ValueError as error:
            raise ValueError(f"cannot restore the features of {path}: {error}") from error
        digests = tensors.pop("train_digests").numpy()
        metric = MCEKISS().to(pick_device(device))
        metric.load_state_dict({name.removeprefix("metric."): t for name, t in tensors.items()})
        return cls(descriptor, metric, header["train_ids"], digests)

    def __repr__(self) -> str:
        name = "features" if self.descriptor is None else self.descriptor.name
        return f"ReIDModel on {name}\n{self.metric.extra_repr()}"

    def _descriptor_header(self) -> dict[str, Any] | None:
        return None if self.descriptor is None else header_of(self.descriptor)

    def _freeze(self) -> FrozenMetric:
        """A tracker embeds every frame, so the metric is frozen again only if it has changed."""
        state = (
            self.metric.form,
            [(x.device, x.dtype, x.sum().item()) for x in self.metric.parameters()],
        )
        if self._frozen is None or self._frozen[0] != state:
            self._frozen = state, self.metric.freeze(compact=False)
        return self._frozen[1]
