"""From a list of names and networks to a descriptor."""

import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from ..core.names import DEFAULT_FEATURES
from ..core.parts import Part, outer_blocks
from ..core.pixels import DEFAULT_SIZE
from .base import Concatenated, Descriptor, Symmetric
from .gog import GOG
from .gog_fast import FastGOG
from .lomo import LOMO
from .network import Network, open_network
from .paper import JointPaperDescriptor, PaperDescriptor

#: A comma list of names, a path, a module, a function or a descriptor, or a list of those.
Features = Any
#: Makes the descriptor of a network, from its name or itself and any size that follows the name.
Opener = Callable[[Any, Any], Descriptor]

_BUILT_IN = {
    kind.name: kind for kind in (PaperDescriptor, JointPaperDescriptor, LOMO, GOG, FastGOG)
}


def make_descriptor(
    features: Features = "default", size: Sequence[int] | None = None
) -> Descriptor:
    """Build a descriptor from a comma list of names, from a network, or from a list of both.

    The names are `paper`, `paper-joint`, `lomo`, `gog`, `gog-fast`, `default`, `timm:NAME` and
    `FILE.onnx`. `@HxW` after a network's gives its size. The ending `-sym` averages one over the
    image and its mirror image, and `-whole` makes it a single part.
    `size` is the (height, width) for all that have none of their own; alone, a network takes it.
    """
    alone = len(_members(features)) == 1

    def network(source: Any, own: Any) -> Descriptor:
        runner = open_network(source, wanted := own or (size if alone else None))
        return Network(runner, size=wanted or (None if runner.size else size))

    return build(features, size or DEFAULT_SIZE, network)


def build(features: Features, size: Sequence[int], network: Opener) -> Descriptor:
    members = [_member(item, size, network) for item in _members(features)]
    if not members:
        raise ValueError("expected one or more features, got an empty list")
    return members[0] if len(members) == 1 else Concatenated(members)


def _members(features: Features) -> Sequence[Any]:
    if isinstance(features, str):
        return [features] if os.path.isfile(features) else [x.strip() for x in features.split(",")]
    return features if isinstance(features, list | tuple) else [features]


def _member(item: Any, size: Sequence[int], network: Opener) -> Descriptor:
    if isinstance(item, Descriptor):
        return item
    if not isinstance(item, str):
        return network(item, None)
    if item == "default" or len(_members(item)) > 1:
        return build(DEFAULT_FEATURES if item == "default" else item, size, network)
    stem, _, ending = item.rpartition("-")
    if ending in ("sym", "whole") and stem != "default":
        descriptor = _member(stem, size, network)
        if ending == "sym":
            return Symmetric(descriptor)
        descriptor.parts = (Part(stem, outer_blocks(descriptor.parts)),)
        descriptor.name += "-whole"
        return descriptor
    if found := re.fullmatch(r"(timm:.*?|.*\.onnx|module)(?:@(\d+)x(\d+))?", item, re.IGNORECASE):
        return network(found[1], found[2] and (int(found[2]), int(found[3])))
    if item not in _BUILT_IN:
        raise ValueError(
            f"unknown features {item!r}: expected default, {', '.join(_BUILT_IN)}, timm:NAME or "
            "FILE.onnx"
        )
    return _BUILT_IN[item](size)
