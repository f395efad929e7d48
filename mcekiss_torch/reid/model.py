"""A descriptor and a metric together, and their file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from ..core.devices import CPU, Device, default_device, home, pick_device
from ..core.embedding import Embedding
from ..core.files import PathLike, write_files
from ..core.fingerprints import fingerprint
from ..core.names import DEFAULT_FALSE_ACCEPT_RATE, MODEL_FILE
from ..core.pixels import DEFAULT_SIZE
from ..data.dataset import ReIDData
from ..data.images import as_batch
from ..descriptors import Descriptor, make_descriptor
from ..fitting.methods import fit_rows
from ..metric import MCEKISS
from . import storage
from .extraction import collect, on_device
from .source import Source

Features = str | nn.Module | Sequence[str | nn.Module]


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

    @classmethod
    @default_device(CPU)
    def fit(
        cls,
        data: ReIDData,
        features: Features = "default",
        *,
        size: Sequence[int] = DEFAULT_SIZE,
        false_accept_rate: float = DEFAULT_FALSE_ACCEPT_RATE,
        device: Device = None,
        **options: Any,
    ) -> Self:
        """Fit on the data's training part, or on all of it if it has no split. Nothing is scored.

        Further options are `MCEKISS`'s.
        """
        rows = np.flatnonzero(data.people & (data.roles is None or data.roles == "train"))
        descriptor = None if data.features is not None else make_descriptor(features, size)
        metric = MCEKISS(parts=data.parts if descriptor is None else descriptor.parts, **options)
        source = Source(data, descriptor, rows, pick_device(device))
        fit_rows(metric, source.training_rows(rows), None, false_accept_rate)
        return cls(descriptor, metric, data.ids[rows].tolist(), source.digests[rows])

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

    @torch.no_grad()
    @default_device(CPU)
    def embed(self, images: Any) -> Embedding:
        """Paths, PIL images or tensors, projected batch by batch."""
        descriptor, metric, items = self.image_descriptor(), self.metric.freeze(), as_batch(images)
        empty = metric.embed(torch.empty(0, descriptor.width, device=CPU))
        batches = on_device(items, descriptor.size, self.device)
        vectors = collect(
            (metric.embed(descriptor(pixels)).packed() for pixels in batches), len(items)
        )
        found = Embedding.unpack(vectors, empty) if len(items) else empty
        return found.to(home(vectors.nbytes, self.device))

    def distances(self, query: Any, gallery: Any) -> Tensor:
        """What a search ranks by, from each query image to each gallery image: (Q, G)."""
        z = self.embed([*(query := as_batch(query)), *as_batch(gallery)])
        return z[: len(query)].distances(z[len(query) :])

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
        saved, descriptor = header["descriptor"], None
        if saved is not None:
            if features is None and "module" in saved["name"].split(","):
                raise ValueError(
                    f"{path} was fitted with a module of your own: pass it as `features`"
                )
            descriptor = make_descriptor(
                saved["name"] if features is None else features, saved["size"]
            )
        digests = tensors.pop("train_digests").numpy()
        metric = MCEKISS().to(pick_device(device))
        metric.load_state_dict({name.removeprefix("metric."): t for name, t in tensors.items()})
        model = cls(descriptor, metric, header["train_ids"], digests)
        if model._descriptor_header() != saved:
            raise ValueError(
                f"{path} was fitted with another descriptor, or other weights: {saved['name']}"
            )
        return model

    def __repr__(self) -> str:
        name = "features" if self.descriptor is None else self.descriptor.name
        return f"ReIDModel on {name}\n{self.metric.extra_repr()}"

    def _descriptor_header(self) -> dict[str, Any] | None:
        if self.descriptor is None:
            return None
        weights = fingerprint(self.descriptor.state_dict())
        return {
            "name": self.descriptor.name,
            "size": list(self.descriptor.size),
            "weights": weights,
        }
