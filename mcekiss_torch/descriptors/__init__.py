"""Images in, features out."""

from collections.abc import Sequence

from torch import nn

from ..core.names import DEFAULT_FEATURES
from ..core.parts import Part, outer_blocks
from ..core.pixels import DEFAULT_SIZE
from .backbones import ModuleDescriptor, TimmDescriptor
from .base import Concatenated, Descriptor, Symmetric
from .gog import GOG
from .gog_fast import FastGOG
from .lomo import LOMO
from .paper import JointPaperDescriptor, PaperDescriptor

__all__ = ["Descriptor", "make_descriptor"]

_BUILT_IN = {
    kind.name: kind for kind in (PaperDescriptor, JointPaperDescriptor, LOMO, GOG, FastGOG)
}


def make_descriptor(
    features: str | nn.Module | Sequence[str | nn.Module] = "default",
    size: Sequence[int] = DEFAULT_SIZE,
) -> Descriptor:
    """Build a descriptor from a comma list of names, from modules, or from a list of both.

    The names are `paper`, `paper-joint`, `lomo`, `gog`, `gog-fast`, `timm:NAME` and `default`.
    The ending `-sym` averages one over the image and its mirror image, and `-whole` makes it a
    single part. `size` is the working (height, width).
    """
    if isinstance(features, Descriptor):
        return features
    if isinstance(features, nn.Module):
        return ModuleDescriptor(features, size)
    items = features.split(",") if isinstance(features, str) else features
    if len(items) == 1 and isinstance(items[0], str) and "," not in items[0]:
        return _named(items[0].strip(), size)
    return Concatenated([make_descriptor(item, size) for item in items])


def _named(name: str, size: Sequence[int]) -> Descriptor:
    if name == "default":
        return make_descriptor(DEFAULT_FEATURES, size)
    stem, _, ending = name.rpartition("-")
    if ending in ("sym", "whole") and not stem.startswith("default"):
        descriptor = _named(stem, size)
        if ending == "sym":
            return Symmetric(descriptor)
        descriptor.name, descriptor.parts = name, (Part(stem, outer_blocks(descriptor.parts)),)
        return descriptor
    if name.startswith("timm:"):
        return TimmDescriptor(name.removeprefix("timm:"), size)
    if name not in _BUILT_IN:
        raise ValueError(
            f"unknown features {name!r}: expected default, {', '.join(_BUILT_IN)} or timm:NAME"
        )
    return _BUILT_IN[name](size)
