"""What `Network` needs of a network, whichever library runs it."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ..core.pixels import DEFAULT_SIZE, Size

#: A mean and a deviation per channel, of images in [0, 1].
Scaling = tuple[Sequence[float], Sequence[float]]
IMAGENET: Scaling = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
UNSCALED: Scaling = (0.0,) * 3, (1.0,) * 3
BYTES: Scaling = (0.0,) * 3, (1 / 255,) * 3
#: The name of the network's own output among its layers.
OUTPUT = "output"


class Runner:
    """`size`, `scaling` and `batch` are what the network itself says, or None."""

    name: str
    size: Size | None = None
    scaling: Scaling | None = None
    #: The only number of images that it takes at once.
    batch: int | None = None
    #: Any parts that it declares.
    parts: Any = None
    #: What to assume if it says nothing.
    usual_sizes: Sequence[Size] = ((256, 128), (224, 224), DEFAULT_SIZE)
    usual_scaling: Scaling = UNSCALED
    #: As in `Descriptor`.
    thread_safe = False
    #: What a model file must carry to run it again.
    files: Mapping[str, bytes] = {}

    def trunk(self, images: Tensor) -> list[str]:
        """The inner layers that everything later depends on, in order."""
        raise NotImplementedError

    def run(self, images: Tensor, layers: Sequence[str]) -> dict[str, Tensor]:
        """These layers' outputs and `OUTPUT`, for scaled float images (B, 3, H, W)."""
        raise NotImplementedError
