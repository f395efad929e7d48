"""A model as one ONNX file, from images to vectors."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from ..core.devices import CPU, default_device
from ..core.extras import import_extra
from ..core.labels import name_some
from ..descriptors import Descriptor, Network
from ..descriptors.base import Concatenated, Symmetric
from ..descriptors.network import fixed_images
from ..descriptors.onnx_networks import PLACEHOLDER, OnnxRunner, open_session
from ..descriptors.saved import networks_of
from .model import ReIDModel

OPSET = 18
#: The most that the file's vectors may differ from the model's, relative to their length.
TOLERANCE = 0.01


class _Whole(nn.Module):
    """Float RGB images in [0, 1] -> plain vectors if the form has them, query and gallery ones."""

    def __init__(self, model: ReIDModel) -> None:
        super().__init__()
        self.descriptor, self.frozen = model.image_descriptor(), model.metric.freeze(False).cpu()
        self.names = ["vectors"] * (self.frozen.form != "indefinite") + ["query", "gallery"]
        runners = (network.runner for network in networks_of(self.descriptor))
        inner = (getattr(runner, "network", None) for runner in runners)
        self.networks = nn.ModuleList(x for x in inner if isinstance(x, nn.Module))

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        z = self.frozen.embed(_features(self.descriptor, images))
        return (z.vectors, z.query_vectors(), z.gallery_vectors())[-len(self.names) :]


@torch.no_grad()
@default_device(CPU)
def to_onnx(model: ReIDModel) -> bytes:
    """The file's bytes, once onnxruntime has given the model's vectors from them."""
    descriptor = model.image_descriptor()
    if others := [leaf.name for leaf in descriptor.leaves() if not isinstance(leaf, Network)]:
        raise ValueError(f"cannot export {name_some(others)}: train on networks alone to export")
    if len(descriptor.sizes) > 1:
        raise ValueError(f"cannot export networks that take different sizes: {descriptor.sizes}")
    import_extra("onnxscript", "onnx")
    whole, images = _Whole(model), fixed_images(descriptor.size, 3)
    expected = whole(images)
    try:
        with warnings.catch_warnings(action="ignore"):
            program: Any = torch.onnx.export(
                whole,
                (images[:2],),
                input_names=["images"],
                output_names=whole.names,
                dynamic_shapes=[{0: "batch"}],
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
        content = bytes(_with_networks(program.model_proto, descriptor).SerializeToString())
        session = open_session(content)
        found = [session.run(None, {"images": images[:n].numpy()}) for n in (1, 3)]
    except Exception as error:  # The exporter and the runtime raise kinds of their own.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ValueError(f"cannot export {descriptor.name}: {cause}") from error
    for outputs in found:
        for own, wanted in zip(map(torch.from_numpy, outputs), expected, strict=True):
            if not (own - wanted[: len(own)]).norm() <= TOLERANCE * wanted[: len(own)].norm():
                raise ValueError(
                    f"cannot export {descriptor.name}: onnxruntime gives other vectors"
                )
    return content


def _features(descriptor: Any, images: Tensor) -> Tensor:
    if isinstance(descriptor, Concatenated):
        return torch.cat([_features(member, images) for member in descriptor.members], 1)
    if isinstance(descriptor, Symmetric):
        return _features(descriptor.base, images).lerp(
            _features(descriptor.base, images.flip(3)), 0.5
        )
    return descriptor.features(images)


def _with_networks(model: Any, descriptor: Descriptor) -> Any:
    """Put each ONNX network where its placeholder is."""
    onnx, nodes = import_extra("onnx", "onnx"), []
    networks = {
        n.runner.key: n for n in networks_of(descriptor) if isinstance(n.runner, OnnxRunner)
    }
    for number, node in enumerate(model.graph.node):
        if f"{node.domain}::{node.op_type}" != PLACEHOLDER:
            nodes.append(node)
            continue
        network: Any = networks[node.attribute[0].s.decode()]
        inner = network.runner.tapped(network.inner_layers)
        inner = onnx.version_converter.convert_version(inner, OPSET)
        graph = onnx.compose.add_prefix(inner, f"network{number}/").graph
        image = f"network{number}/{network.runner.input}"
        model.graph.initializer.extend(graph.initializer)
        nodes += _wired(graph, image, node, network.runner.batch)
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    kept = [x for x in model.opset_import if x.domain != PLACEHOLDER.partition("::")[0]]
    model.ClearField("opset_import")
    model.opset_import.extend(kept)
    return model


def _wired(graph: Any, image: str, placeholder: Any, batch: int | None) -> list[Any]:
    """The graph's nodes between the placeholder's ends; in a loop, if it takes single images."""
    onnx = import_extra("onnx", "onnx")
    make, source, ends = onnx.helper.make_node, placeholder.input[0], list(placeholder.output)
    floats = [f"{x.name}/float" for x in graph.output]
    casts = [
        make("Cast", [x.name], [f"{x.name}/float"], to=onnx.TensorProto.FLOAT) for x in graph.output
    ]
    if batch is None:
        named = [make("Identity", [a], [b]) for a, b in zip(floats, ends, strict=True)]
        return [make("Identity", [source], [image]), *graph.node, *casts, *named]
    if batch > 1:
        raise ValueError(f"its batch is fixed at {batch}, where 1 or a free one is needed")
    axis, single = f"{image}/axis", f"{image}/single"
    nodes = [
        make("Constant", [], [axis], value_ints=[0]),
        make("Unsqueeze", [single, axis], [image]),
    ]
    nodes += [*graph.node, *casts, *(make("Squeeze", [x, axis], [f"{x}/row"]) for x in floats)]
    rows = [onnx.ValueInfoProto(name=f"{x}/row") for x in floats]
    body = onnx.helper.make_graph(nodes, "network", [onnx.ValueInfoProto(name=single)], rows)
    return [make("Scan", [source], ends, body=body, num_scan_inputs=1)]
