"""The networks of version-1 models, whose galleries hold vectors of exactly these features."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core.devices import default_device
from ..core.extras import import_extra
from ..core.parts import Part, as_parts
from ..core.pixels import DEFAULT_SIZE
from ..core.tensors import signed_root
from .base import Descriptor, strip_parts
from .torch_networks import evaluating

STRIPES = 8


class ModuleDescriptor(Descriptor):
    """A module that maps float images (B, 3, *size) in [0, 1] to features (B, ...)."""

    name = "module"

    def __init__(self, module: nn.Module, size: Sequence[int] = DEFAULT_SIZE) -> None:
        super().__init__(size)
        self.module = module
        with torch.no_grad():
            self._width = self._run(torch.zeros(1, 3, *self.size)).shape[1]
        declared: Any = getattr(module, "parts", None)
        self.parts = as_parts(declared or [Part(self.name, ((0, self._width),))])

    @property
    def width(self) -> int:
        return self._width

    def describe(self, pixels: Tensor, out: Tensor) -> None:
        out.copy_(self._run(pixels / 255))

    def _run(self, images: Tensor) -> Tensor:
        weight = next(self.module.parameters(), images)
        with evaluating(self.module), default_device(weight.device):
            features: Tensor = self.module(images.to(weight))
        return features.flatten(1)


class TimmDescriptor(Descriptor):
    """The middle stages of a pretrained timm backbone, pooled into eight stripes, square-rooted.

    The network sees the image at twice the working size. The last stage is left out: it describes
    ImageNet's classes, not appearance.
    """

    cpu_batch, gpu_batch = 8, 256

    def __init__(self, name: str, size: Sequence[int] = DEFAULT_SIZE) -> None:
        super().__init__(size)
        self.name, self.network = name, _load_backbone(name.removeprefix("timm:"))
        config = self.network.pretrained_cfg
        self._mean, self._std = config["mean"], config["std"]
        self.parts = strip_parts(self.name, self.network.feature_info.channels(), STRIPES, (3, 5))

    def describe(self, pixels: Tensor, out: Tensor) -> None:
        images = F.interpolate(pixels / 255, scale_factor=2, mode="bilinear")
        mean, std = images.new_tensor([self._mean, self._std])[:, :, None, None]
        images = ((images - mean) / std).contiguous(memory_format=torch.channels_last)
        maps = self.network.eval().to(pixels.device)(images)
        for (start, stop), stage in zip(self.parts[0].blocks, maps, strict=True):
            if str(getattr(self.network, "output_fmt", "")).endswith("NHWC"):
                stage = stage.permute(0, 3, 1, 2)
            offset = (torch.arange(stage.shape[3], device=stage.device) + 0.5) / stage.shape[3]
            weights = torch.softmax(-0.5 * ((offset - 0.5) / 0.25) ** 2, 0)
            rows = (stage * weights).sum(3)
            stripes = F.adaptive_avg_pool1d(rows, STRIPES).mT.flatten(1)
            out[:, start:stop] = signed_root(stripes)


def _load_backbone(model: str) -> Any:
    timm = import_extra("timm", "timm")
    if not timm.is_model(model):
        raise ValueError(f"timm has no model {model!r}; one that it has is resnet50.a1_in1k")
    # Building a network draws its initial weights from the global random state.
    with torch.random.fork_rng([]):
        try:
            whole: Any = timm.create_model(model, features_only=True)
            count = len(whole.feature_info.channels())
            stages = tuple(range(max(count - 4, 0), count - 1))
            network: Any = timm.create_model(model, True, features_only=True, out_indices=stages)
        except RuntimeError as error:
            raise ValueError(f"timm could not load {model!r}: {error}") from error
    return network.eval().requires_grad_(False).to(memory_format=torch.channels_last)
