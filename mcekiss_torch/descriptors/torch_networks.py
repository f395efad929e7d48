"""Running a user's module or function, or a timm model, and reading its inner layers."""

import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from graphlib import TopologicalSorter
from itertools import chain
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from ..core.devices import CPU, default_device
from ..core.extras import import_extra
from ..core.labels import name_some
from ..core.pixels import Size
from ..core.precision import inner
from .layers import trunk
from .runner import OUTPUT, Runner

#: Where Hugging Face's outputs hold a description. A pooler may have random weights.
OUTPUT_KEYS = ("image_embeds", "last_hidden_state")
#: A timm model that is configured for a longer side than the first runs at the second.
LONGEST_SIDE, SMALLER = 384, (224, 224)
LOCAL = "timm:local-dir:"


class ModuleRunner(Runner):
    """It runs in evaluation mode, on the device and in the type of its weights, else on the CPU."""

    name = "module"

    def __init__(self, network: Any) -> None:
        is_program = isinstance(network, torch.export.ExportedProgram)
        self.network: Callable[[Tensor], Any] = network.module() if is_program else network
        if not callable(self.network):
            raise ValueError(
                f"expected a name, a module or a function as features, got {network!r}"
            )
        self.parts = getattr(network, "parts", None)
        if config := getattr(network, "pretrained_cfg", None):
            self.scaling = config["mean"], config["std"]
            self.size = getattr(getattr(network, "patch_embed", None), "img_size", None)
            self.size = self.size or tuple(config["input_size"][1:])
        if isinstance(side := getattr(getattr(network, "config", None), "image_size", None), int):
            self.size = (side, side) if side <= LONGEST_SIDE else SMALLER
        if isinstance(self.network, torch.fx.GraphModule):
            inputs = self.network.graph.find_nodes(op="placeholder")
            if len(shape := getattr(inputs[0].meta.get("val"), "shape", ())) == 4:
                batch, _, height, width = (n if isinstance(n, int) else None for n in shape)
                self.batch, self.size = batch, (height, width) if height and width else None

    def trunk(self, images: Tensor) -> list[str]:
        """Autograd's graph tells them from the layers inside a residual block."""
        nodes: dict[str, Any] = {}
        with torch.inference_mode(False), torch.enable_grad(), suppress(RuntimeError):
            start = images.clone().requires_grad_() + 0
            self._call(start, self._layers(), lambda name, x: nodes.update({name: x.grad_fn}))
        if nodes.get(OUTPUT) is None:
            return []
        inputs, waiting = {}, [nodes[OUTPUT]]
        while waiting:
            if (node := waiting.pop()) not in inputs:
                inputs[node] = [earlier for earlier, _ in node.next_functions if earlier]
                waiting += inputs[node]
        steps = ((inputs[node], [node]) for node in TopologicalSorter(inputs).static_order())
        names = {node: name for name, node in nodes.items() if name != OUTPUT}
        return [names[node] for node in trunk(steps, start.grad_fn) if node in names]

    def run(self, images: Tensor, layers: Sequence[str]) -> dict[str, Tensor]:
        known, found = self._layers(), {}
        if absent := [name for name in layers if name not in known]:
            raise ValueError(f"it has no layer {name_some(absent)}, but {name_some([*known])}")
        # A later layer may work in place.
        keep = lambda name, x: found.update({name: x.to(images, copy=True)})  # noqa: E731
        self._call(images, {name: known[name] for name in layers}, keep)
        return found

    def _layers(self) -> dict[str, nn.Module]:
        modules = self.network.named_modules() if isinstance(self.network, nn.Module) else ()
        return {n: m for n, m in modules if n and not isinstance(m, torch.jit.ScriptModule)}

    def _call(
        self, images: Tensor, layers: Mapping[str, nn.Module], see: Callable[[str, Tensor], None]
    ) -> None:
        # Hooks are shared with other threads that run the network. An exporter runs alone.
        network, thread = (
            self.network,
            int if torch.compiler.is_exporting() else threading.get_ident,
        )

        def hook(name: str, caller: int | None, _: nn.Module, inputs: Any, output: Any) -> None:
            if caller == thread() and (found := _first_tensor(output)) is not None:
                see(name, found)

        with ExitStack() as undo:
            like = torch.empty(0, device=CPU)
            if isinstance(network, nn.Module):
                weights = chain(network.parameters(), network.buffers())
                like = next((x for x in weights if x.is_floating_point()), like)
                undo.enter_context(evaluating(network))
            for name, layer in layers.items():
                undo.enter_context(layer.register_forward_hook(partial(hook, name, thread())))
            with default_device(like.device):
                output = network(images.to(like))
        if (found := _first_tensor(output)) is None:
            raise ValueError(f"expected it to return a tensor, got {type(output).__name__}")
        see(OUTPUT, found)


class TimmRunner(ModuleRunner):
    """A pretrained model by any name that timm takes. It follows the images' device."""

    network: Any

    def __init__(self, name: str, size: Size | None, files: Mapping[str, bytes] | None) -> None:
        if files:
            with tempfile.TemporaryDirectory() as folder:
                for file in ("config.json", "model.safetensors"):
                    Path(folder, file).write_bytes(files[file])
                network = _create(LOCAL + folder, size)
        else:
            network = _create(name, size)
        super().__init__(network)
        self.name = name
        if max(network.pretrained_cfg["input_size"]) > LONGEST_SIDE:
            self.size, self.usual_sizes = None, [SMALLER]
        if name.startswith(LOCAL):
            weights = {key: x.contiguous() for key, x in network.state_dict().items()}
            self.files = files or {
                "config.json": Path(name.removeprefix(LOCAL), "config.json").read_bytes(),
                "model.safetensors": safetensors.torch.save(weights),
            }
        for layer in network.to(memory_format=torch.channels_last).modules():
            if type(layer) is nn.Linear:
                layer.__class__ = _Linear

    def run(self, images: Tensor, layers: Sequence[str]) -> dict[str, Tensor]:
        if not torch.compiler.is_exporting():
            self.network.to(images.device)
        return super().run(images.contiguous(memory_format=torch.channels_last), layers)


class _Linear(nn.Linear):
    """Through `inner`, which can halve a transformer's time on a CPU."""

    def forward(self, x: Tensor) -> Tensor:
        y = inner(x.flatten(0, -2), self.weight).unflatten(0, x.shape[:-1])
        return y if self.bias is None else y + self.bias


def _create(name: str, size: Size | None) -> Any:
    timm, model = import_extra("timm", "timm"), name.removeprefix("timm:")
    if ":" not in model and not timm.is_model(model):
        raise ValueError(f"timm has no model {model!r}; one that it has is resnet50.a1_in1k")
    create = partial(timm.create_model, model, True, num_classes=0)
    # Building a network draws its initial weights from the global random state.
    with torch.random.fork_rng([]), torch.inference_mode(False), default_device(CPU):
        try:
            config = (network := create()).pretrained_cfg
            own = tuple(config["input_size"][1:])
            size = size or (own if max(own) <= LONGEST_SIDE else SMALLER)
            if size != own and config.get("fixed_input_size"):
                network = create(img_size=size)
        except Exception as error:  # Its loaders and the hub's client raise a dozen kinds.
            raise ValueError(f"timm could not load {model!r}: {error}") from error
    return network.eval().requires_grad_(False)


def _first_tensor(output: Any) -> Tensor | None:
    if isinstance(output, Mapping):
        output = [*(output.get(key) for key in OUTPUT_KEYS), *output.values()]
    if isinstance(output, tuple | list):
        return next((x for x in map(_first_tensor, output) if x is not None), None)
    return torch.as_tensor(output) if hasattr(output, "shape") else None


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    # An exported module has no modes to switch, and a frozen one no `training`.
    training = [child for child in module.modules() if getattr(child, "training", False)]
    if training:
        with suppress(NotImplementedError):
            module.eval()
    try:
        yield
    finally:
        for child in training:
            child.training = True
