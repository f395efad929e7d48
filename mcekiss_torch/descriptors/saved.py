"""What a model file says about its descriptor, and making that descriptor again."""

import copy
from collections.abc import Mapping
from typing import Any

from ..core.fingerprints import fingerprint
from ..core.names import DEFAULT_FEATURES
from .base import Descriptor
from .names import Features, build
from .network import Network, open_network
from .torch_networks import LOCAL
from .version1 import ModuleDescriptor, TimmDescriptor


def networks_of(descriptor: Descriptor) -> list[Network]:
    return [leaf for leaf in descriptor.leaves() if isinstance(leaf, Network)]


def header_of(descriptor: Descriptor) -> dict[str, Any]:
    weights = fingerprint(descriptor.state_dict())
    header: dict[str, Any] = {
        "name": descriptor.name,
        "size": [*descriptor.size],
        "weights": weights,
    }
    if descriptor.drafts:
        header["drafts"] = True
    if networks := networks_of(descriptor):
        header["networks"] = [own.settings() | {"signature": own.signature} for own in networks]
    return header


def files_of(descriptor: Descriptor) -> dict[str, bytes]:
    """The networks that could not be had again by their names."""
    networks = enumerate(networks_of(descriptor))
    return {f"{i}/{name}": file for i, own in networks for name, file in own.runner.files.items()}


def restore(saved: Mapping[str, Any], files: Mapping[str, bytes], features: Features) -> Descriptor:
    """`features` stands in for the saved name. A ValueError says why it is not that descriptor."""
    waiting = list(enumerate(saved.get("networks", ())))

    def network(source: Any, _: Any) -> Descriptor:
        if isinstance(source, str) and source == "module":
            raise ValueError("it was fitted with a module of your own: pass it as `features`")
        if "networks" not in saved:
            kind: Any = TimmDescriptor if isinstance(source, str) else ModuleDescriptor
            return kind(source, saved["size"])
        if not waiting:
            raise ValueError(f"it was fitted with another descriptor: {saved['name']}")
        number, settings = waiting.pop(0)
        own = {k.partition("/")[2]: v for k, v in files.items() if k.startswith(f"{number}/")}
        own = own if features is None else {}
        if features is None and not own and (source.startswith(LOCAL) or source[:5] != "timm:"):
            raise ValueError(f"it does not hold its network, {source}")
        runner = open_network(source, settings["size"], own)
        return Network(runner, **{k: v for k, v in settings.items() if k != "signature"})

    # Version 1 hashed its weights' names, which depend on how the list was nested.
    spellings = dict.fromkeys([saved["name"], saved["name"].replace(DEFAULT_FEATURES, "default")])
    for given in spellings if features is None else [features]:
        found = copy.copy(build(given, saved["size"], network))
        found.drafts = saved.get("drafts", False)
        for own, settings in zip(networks_of(found), saved.get("networks", ()), strict=False):
            if own.answers_like(settings["signature"]):
                own.signature = settings["signature"]  # Galleries know a model by its header.
        if header_of(found) == saved:
            return found
        waiting = list(enumerate(saved.get("networks", ())))
    raise ValueError(f"it was fitted with another descriptor, or other weights: {saved['name']}")
