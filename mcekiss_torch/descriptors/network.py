"""Any image network as a descriptor: its inner layers in stripes, and its own output."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..core.devices import CPU, default_device
from ..core.parts import OWN_OUTPUT, Part, as_parts
from ..core.pixels import Size
from ..core.precision import full_precision
from .base import Descriptor, checked_size, strip_parts
from .layers import STRIPES, Grid, choose_layers
from .onnx_networks import FILE, OnnxRunner, read_onnx
from .runner import OUTPUT, UNSCALED, Runner
from .torch_networks import ModuleRunner, TimmRunner

#: A network is known by so many of its features of a fixed image, to within this relative error.
SIGNATURE_LENGTH, TOLERANCE = 256, 0.01


class Network(Descriptor):
    """A module, a function, an ONNX file or "timm:NAME", from RGB images (B, 3, H, W) to anything.

    size: the (height, width) that it sees. mean, std: what it wants taken from images in [0, 1].
    Both are read from its graph or its configuration; `assumed` says what could not be.
    layers: submodules or ONNX values to pool. By default they are found, and [] pools none.
    A module that declares `parts` gives its output alone, with those.
    """

    sides, cpu_batch = (8, 2048), 64

    @default_device(CPU)
    def __init__(
        self,
        network: Any,
        *,
        size: Sequence[int] | None = None,
        mean: Sequence[float] | float | None = None,
        std: Sequence[float] | float | None = None,
        layers: Sequence[str] | None = None,
    ) -> None:
        runner = network if isinstance(network, Runner) else open_network(network, size)
        super().__init__()
        self.runner, self.name = runner, runner.name
        self.thread_safe = runner.thread_safe
        given, usual = (mean, std), runner.scaling or runner.usual_scaling
        self.mean, self.std = (
            torch.as_tensor(own if own is not None else other).double().expand(3).tolist()
            for own, other in zip(given, usual, strict=True)
        )
        known = size or runner.size
        self._try([known] if known else runner.usual_sizes, layers)
        guesses = [f"images of {self.size[0]} x {self.size[1]}"] * (not known)
        if mean is None and std is None and runner.scaling is None:
            guesses.append("values in [0, 1]" if usual == UNSCALED else "ImageNet's scaling")
        guessed = f"{self.name} does not say what it takes: assuming {' and '.join(guesses)}."
        self.assumed = guessed * bool(guesses)
        if guesses:
            logging.getLogger("mcekiss_torch").warning(guessed)

    @property
    def width(self) -> int:
        return self._width

    @property
    def inner_layers(self) -> list[str]:
        return [name for name in self.grids if name != OUTPUT]

    def batch_size(self, device: torch.device) -> int:
        fixed = self.runner.batch or 1
        return max(super().batch_size(device) // fixed, 1) * fixed

    def describe(self, pixels: Tensor, out: Tensor) -> None:
        out.copy_(self.features(pixels / 255))

    def features(self, images: Tensor) -> Tensor:
        """Of float images (B, 3, *size) in [0, 1]. Gradients reach a torch network's weights."""
        found = self._run(images, self.inner_layers)
        own = found[OUTPUT]
        if (grid := self._output_grid) is not None:
            first = grid.kind == "tokens" and own.shape[1] > grid.height * grid.width
            axes = {"chw": (2, 3), "hwc": (1, 2), "tokens": (1,)}[grid.kind]
            own = own[:, 0] if first else own.mean(axes)
        stripes = [grid.stripes(found[name]) for name, grid in self.grids.items()]
        return torch.cat([*stripes, own.reshape(own.shape[0], -1)], 1)

    def settings(self) -> dict[str, Any]:
        """The keywords that make this again."""
        return {
            "size": list(self.size),
            "mean": self.mean,
            "std": self.std,
            "layers": [*self.grids],
        }

    def summary(self) -> str:
        pooled = f"{len(self.grids)} inner layer(s) and its output" if self.grids else "its output"
        return f"{self.name} at {self.size[0]} x {self.size[1]}: {pooled}. {self.assumed}".strip()

    def answers_like(self, signature: Sequence[float]) -> bool:
        own, theirs = (torch.tensor(x, device=CPU) for x in (self.signature, signature))
        return own.shape == theirs.shape and bool((own - theirs).norm() <= TOLERANCE * own.norm())

    def _run(self, images: Tensor, layers: Sequence[str]) -> dict[str, Tensor]:
        images, batch = self._scaled(images), self.runner.batch
        if batch is None or torch.compiler.is_exporting() or len(images) == batch:
            return self.runner.run(images, layers)
        filled = images[torch.arange(len(images) + -len(images) % batch) % len(images)]
        shares = [self.runner.run(share, layers) for share in filled.split(batch)]
        return {name: torch.cat([x[name] for x in shares])[: len(images)] for name in shares[0]}

    def _scaled(self, images: Tensor) -> Tensor:
        mean, std = images.new_tensor([self.mean, self.std])[:, :, None, None]
        return (images - mean).div_(std)

    def _try(self, sizes: Sequence[Sequence[int]], layers: Sequence[str] | None) -> None:
        """Take the first of these sizes at which it runs."""
        batch, errors = self.runner.batch, []
        for size in sizes:
            self.size, self.runner.batch = checked_size(size, self.sides), batch
            try:
                with torch.no_grad(), full_precision(CPU):
                    return self._probe([] if self.runner.parts else layers, self.runner.parts)
            except Exception as error:  # Somebody else's network can raise anything.
                errors.append(error)
        cause = str(errors[0]).strip().partition("\n")[0] or type(errors[0]).__name__
        sides = f"{sizes[0][0]} x {sizes[0][1]}"
        raise ValueError(f"{self.name} cannot run on images of {sides}: {cause}") from errors[0]

    def _probe(self, layers: Sequence[str] | None, declared: Any) -> None:
        """Run on fixed images, to choose the layers and to learn the features' widths."""
        images, runner = fixed_images(self.size), self.runner
        try:
            self._run(images, [])
        except Exception:  # It may take one image at a time. If not, it fails again below.
            runner.batch = runner.batch or 1
        if (names := layers) is None:
            names = [*runner.trunk(self._scaled(images[[0] * (runner.batch or 1)])), OUTPUT]
        found = self._run(images, [name for name in names if name != OUTPUT])
        if found[OUTPUT].shape[:1] != images.shape[:1]:
            raise ValueError(
                f"expected a row per image, got the shape {tuple(found[OUTPUT].shape)}"
            )
        batched = {name: x for name, x in found.items() if x.shape[:1] == images.shape[:1]}
        grids = {name: grid for name, x in batched.items() if (grid := Grid.of(x.shape, self.size))}
        if layers is None:
            layers = choose_layers({n: grids[n] for n in names if n in grids}, self.size)
        elif flat := [name for name in layers if name not in grids]:
            raise ValueError(f"{', '.join(flat)} gives no map or grid of tokens")
        self.grids = {name: grids[name] for name in layers}
        self._output_grid = None if declared else grids.get(OUTPUT)
        features = self.features(images)
        if not features.isfinite().all():
            raise ValueError("its output holds NaN or infinity")
        self._width = features.shape[1]
        self.signature = features[0, :: -(-self._width // SIGNATURE_LENGTH)].tolist()
        channels = [grid.stripes(found[n]).shape[1] // STRIPES for n, grid in self.grids.items()]
        self.parts = as_parts(declared) if declared else _parts(self.name, channels, self._width)


def open_network(
    source: Any, size: Sequence[int] | None, files: Mapping[str, bytes] | None = None
) -> Runner:
    """With `files`, which a model carries, nothing is read from the place that the name gives."""
    if not isinstance(source, str | os.PathLike):
        return ModuleRunner(source)
    if (name := os.fspath(source)).startswith("timm:"):
        return TimmRunner(name, checked_size(size, Network.sides) if size else None, files)
    content = files[FILE] if files else read_onnx(Path(name).expanduser())
    return OnnxRunner(Path(name).stem.replace(",", " ") + ".onnx", content)


def fixed_images(size: Size, count: int = 2) -> Tensor:
    """Coloured waves, in [0, 1], that every machine draws alike."""
    y, x = (torch.linspace(0, 1, side, device=CPU) for side in size)
    rate = torch.arange(1.0, 3 * count + 1, device=CPU).view(count, 3, 1, 1)
    waves = (7 * rate * y[:, None] ** 2).sin() + (40 * x * y[:, None] / rate + 9 * rate * x).sin()
    return (waves * 60 + 128).round() / 255


def _parts(name: str, channels: Sequence[int], width: int) -> tuple[Part, ...]:
    """Each layer, the upper, middle and lower stripes of them all, and the output."""
    own = Part(name + OWN_OUTPUT, ((STRIPES * sum(channels), width),))
    if not channels:
        return (own,)
    whole, *strips = strip_parts(name, channels, STRIPES, (3, 5))
    layers = [Part(f"{name} layer {i}", (block,)) for i, block in enumerate(whole.blocks, 1)]
    return (*layers, *strips, own)
