"""Choosing a device, and keeping what is not a batch off it."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

Device = str | torch.device | None
CPU = torch.device("cpu")
#: Vectors to search or score move to a GPU only up to so many bytes.
RESIDENT_BYTES = 2 << 30


def pick_device(device: Device = None) -> torch.device:
    """The given device, checked, or else the best one that works."""
    if device is None or device == "auto":
        gpu = torch.device("cuda")
        return gpu if torch.cuda.is_available() and not _fault(gpu) else CPU
    try:
        chosen = torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"unknown device {device!r}: expected cpu, cuda or cuda:N") from error
    if chosen.type == "cpu":
        return chosen
    if chosen.type != "cuda" or (chosen.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"device {device} is not available here: use cpu, or an NVIDIA GPU that is"
        )
    if fault := _fault(chosen):
        raise ValueError(f"this build of torch cannot run on device {device}: {fault}")
    return chosen


def home(size: int, device: torch.device) -> torch.device:
    """Where so many bytes of vectors live and are searched."""
    return device if size <= RESIDENT_BYTES else CPU


def _fault(device: torch.device) -> str:
    """Torch lists a card that is too old or too new for it, and fails at the first operation."""
    try:
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        return str(error).partition("\n")[0] or type(error).__name__
    return ""


def release_memory() -> None:
    """Give the system back what a fit's many freed tensors leave behind in glibc's heap."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def default_device(device: torch.device) -> Iterator[None]:
    """Undo `torch.set_default_device`: labels, indices and random draws belong on the CPU."""
    with nullcontext() if torch.get_default_device() == device else device:
        yield
