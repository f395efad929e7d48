"""The container of model and gallery files: safetensors with a checked JSON header."""

import errno
import json
import math
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.files import Content, PathLike

FORMAT_VERSION = 2
#: Version 2 packs a large matrix of whole numbers from -8 to 7 into four bits each.
_LEAST_PACKED, _BIAS = 1 << 16, 8
_KEY = "mcekiss-torch"


def pack(kind: str, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> bytes:
    """A file's bytes."""
    return safetensors.torch.save(*_stored(kind, header, tensors))


def writer(kind: str, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Content:
    """What writes the same file straight from the tensors' memory."""
    stored, metadata = _stored(kind, header, tensors)

    def write(file: BinaryIO) -> None:
        try:
            safetensors.torch.save_file(stored, file.name, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(errno.EIO, str(error)) from error

    return write


def _stored(
    kind: str, header: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Tensors and metadata. Floats are stored in fewer bits where that loses nothing."""
    stored, packed = {}, {}
    for name, tensor in tensors.items():
        stored[name] = _narrowed(tensor.detach().cpu().contiguous())
        if tensor.is_floating_point() and stored[name].dtype == torch.uint8:
            packed[name] = list(tensor.shape)
    text = json.dumps({**header, "packed": packed})
    envelope = {
        "kind": kind,
        "version": FORMAT_VERSION,
        "checksum": _checksum(text, stored),
        "header": text,
    }
    return stored, {_KEY: json.dumps(envelope)}


def unpack(kind: str, path: PathLike) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A file's header, with its checksum added, and its tensors, which may be in narrower types."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no {kind} file at {path}")
    try:
        with _opened(path) as file:
            text = (file.metadata() or {}).get(_KEY)
            if text is None:
                raise ValueError(f"{path} is a safetensors file, but not a mcekiss-torch {kind}")
            envelope = json.loads(text)
            if envelope["version"] > FORMAT_VERSION:
                raise ValueError(
                    f"{path} has format version {envelope['version']}, newer than this "
                    f"mcekiss-torch's {FORMAT_VERSION}: upgrade to read it"
                )
            if envelope["kind"] != kind:
                raise ValueError(f"{path} is a {envelope['kind']} file, not a {kind} file")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if _checksum(envelope["header"], tensors) != envelope["checksum"]:
            raise ValueError(f"{path} is damaged: its contents do not match their checksum")
        header = json.loads(envelope["header"]) | {"checksum": envelope["checksum"]}
        for name, shape in header.pop("packed", {}).items():
            tensors[name] = _unpacked(tensors[name], shape)
        return header, tensors
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged, or not a mcekiss-torch {kind}: {error}") from error


def envelope_of(path: PathLike) -> dict[str, Any]:
    """The kind, version and checksum of one of our files; nothing for any other path."""
    try:
        with _opened(path) as file:
            return dict(json.loads((file.metadata() or {}).get(_KEY, "{}")))
    except safetensors.SafetensorError, OSError, ValueError:
        return {}


@contextmanager
def _opened(path: PathLike) -> Iterator[Any]:
    """Safetensors takes only paths in UTF-8, so any other file is named by its descriptor."""
    with open(path, "rb") as raw:
        name = f"/dev/fd/{raw.fileno()}" if re.search("[\udc80-\udcff]", str(path)) else path
        with safetensors.safe_open(name, "pt", backend="pread") as file:
            yield file


def _narrowed(tensor: Tensor) -> Tensor:
    if tensor.is_floating_point() and tensor.numel() >= _LEAST_PACKED:
        whole = tensor.to(torch.int8).clamp_(-_BIAS, _BIAS - 1)
        if (whole == tensor).all():
            codes = F.pad(whole.flatten() + _BIAS, (0, tensor.numel() % 2)).byte()
            low, high = codes.view(2, -1)
            return low | high << 4
    if tensor.dtype != torch.float32:
        return tensor
    half = tensor.half()
    return half if torch.equal(half.float(), tensor) else tensor


def _unpacked(packed: Tensor, shape: list[int]) -> Tensor:
    codes = torch.cat([packed & 15, packed >> 4]).view(torch.int8)
    return codes[: math.prod(shape)].sub_(_BIAS).view(shape)


def _checksum(text: str, tensors: Mapping[str, Tensor]) -> int:
    value = zlib.crc32(text.encode())
    for name in sorted(tensors):
        value = zlib.crc32(
            f"{name}{tuple(tensors[name].shape)}{tensors[name].dtype}".encode(), value
        )
        if tensors[name].numel():
            value = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, value)
    return value
