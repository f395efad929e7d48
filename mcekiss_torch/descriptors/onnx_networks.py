"""Running an ONNX file with onnxruntime, and reading its inner layers."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.extras import import_extra
from ..core.labels import name_some
from .layers import trunk
from .runner import BYTES, IMAGENET, OUTPUT, UNSCALED, Runner

FILE = "network.onnx"
#: A graph that first subtracts or divides by more than this expects pixels up to 255.
LARGEST_UNIT_CONSTANT = 16
#: The operator that stands for a network while torch exports what surrounds it.
PLACEHOLDER = "mcekiss::Network"


def read_onnx(path: Path) -> bytes:
    """The file, with any weights that lie beside it inside."""
    if not path.is_file():
        raise FileNotFoundError(f"there is no network at {path}")
    onnx = import_extra("onnx", "onnx")
    try:
        return bytes(onnx.load(path).SerializeToString())
    except Exception as error:  # Protobuf's and ONNX's errors share no other base.
        raise ValueError(f"{path} is not an ONNX file that can be read: {error}") from error


class OnnxRunner(Runner):
    """It runs on the CPU, from the bytes alone."""

    usual_scaling, thread_safe = IMAGENET, True

    def __init__(self, name: str, content: bytes) -> None:
        onnx = import_extra("onnx", "onnx")
        self.name, self.files = name, {FILE: content}
        model = onnx.load_from_string(content)
        if any(map(onnx.external_data_helper.uses_external_data, _tensors(model))):
            raise ValueError(f"{name} refers to other files, which are never read")
        constants = {x.name: x for x in model.graph.initializer}
        constants |= {
            n.output[0]: n.attribute[0].t for n in model.graph.node if n.op_type == "Constant"
        }
        inputs = [x for x in model.graph.input if x.name not in constants]
        shape = [d.dim_value for x in inputs for d in x.type.tensor_type.shape.dim]
        if len(inputs) != 1 or len(shape) != 4 or not {shape[1], shape[3]} & {0, 3}:
            found = f"{len(inputs)} input(s) with the sides {shape}"
            raise ValueError(f"expected {name} to take one batch of RGB images, but it has {found}")
        self.input, self._output = inputs[0].name, model.graph.output[0].name
        self._dtype = onnx.helper.tensor_dtype_to_np_dtype(inputs[0].type.tensor_type.elem_type)
        self._channels_last = shape[1] != 3 and shape[3] == 3
        height, width = shape[1:3] if self._channels_last else shape[2:]
        self.batch = shape[0] if shape[0] > 0 else None
        self.size = (height, width) if min(height, width) > 0 else None
        # What is computed from a shape does not depend on the image.
        nodes = [node for node in model.graph.node if node.op_type not in ("Shape", "Size")]
        self._trunk = trunk((([*n.input], [*n.output]) for n in nodes), self.input)
        self._values = {value for node in nodes for value in node.output}
        first = next((n for n in nodes if n.op_type not in ("Constant", "Cast", "Transpose")), None)
        given = [constants[x] for x in first.input if x in constants] if first else []
        if self._dtype == np.uint8:
            self.scaling = BYTES
        elif first and given and first.op_type in ("Sub", "Div", "Mul"):
            values = np.abs(onnx.numpy_helper.to_array(given[0]))
            largest = 1 / values.min() if first.op_type == "Mul" else values.max()
            self.scaling = BYTES if largest > LARGEST_UNIT_CONSTANT else UNSCALED
        self._sessions: dict[tuple[int, tuple[str, ...]], Any] = {}
        self._shapes: list[Sequence[int]] = []

    @property
    def key(self) -> str:
        """Tells this network's placeholders from another's."""
        return str(id(self))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_sessions": {}}

    def trunk(self, images: Tensor) -> list[str]:
        return [name for name in self._trunk if name != self._output]

    def tapped(self, layers: Sequence[str]) -> Any:
        """The model, with these layers and then its first output as outputs."""
        onnx = import_extra("onnx", "onnx")
        if absent := [name for name in layers if name not in self._values]:
            raise ValueError(f"its graph has no value {name_some(absent)}")
        model = onnx.load_from_string(self.files[FILE])
        del model.graph.output[:]
        model.graph.output.extend(onnx.ValueInfoProto(name=n) for n in (*layers, self._output))
        return model

    def run(self, images: Tensor, layers: Sequence[str]) -> dict[str, Tensor]:
        x = images.permute(0, 2, 3, 1) if self._channels_last else images
        x = x.round() if self._dtype == np.uint8 else x
        x = x.to(getattr(torch, self._dtype.name))
        if torch.compiler.is_exporting():
            shapes = [[x.shape[0], *shape] for shape in self._shapes]
            options: Any = {"dtypes": [torch.float32] * len(shapes), "shapes": shapes, "version": 1}
            outputs = torch.onnx.ops.symbolic_multi_out(
                PLACEHOLDER, [x], {"key": self.key}, **options
            )
        else:
            outputs = self._infer(x.cpu().contiguous().numpy(), layers)
            self._shapes = [y.shape[1:] for y in outputs]
        return {name: y.to(images) for name, y in zip((*layers, OUTPUT), outputs, strict=True)}

    def _infer(self, x: np.ndarray, layers: Sequence[str]) -> Sequence[Tensor]:
        """On the calling thread's share of the cores: one, if batches run side by side."""
        key = torch.get_num_threads(), tuple(layers)
        if (session := self._sessions.get(key)) is None:
            session = open_session(self.tapped(layers).SerializeToString(), key[0])
            alike = {own: kept for own, kept in self._sessions.items() if own[1] == key[1]}
            self._sessions = {**alike, key: session}
        return [torch.from_numpy(y) for y in session.run(None, {self.input: x})]


def open_session(content: bytes, threads: int = 0) -> Any:
    runtime = import_extra("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    # Idle threads would otherwise keep the cores from torch.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return runtime.InferenceSession(content, options, ["CPUExecutionProvider"])


def _tensors(message: Any) -> Iterator[Any]:
    """Every tensor in a protobuf message, however deep."""
    if message.DESCRIPTOR.name == "TensorProto":
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _tensors(child)
