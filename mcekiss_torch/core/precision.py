"""Keeping distances and statistics in float32 or better, whatever the caller has switched on."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def at_least_float32(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def no_autocast(device: torch.device) -> torch.autocast:
    return torch.autocast("cpu" if device.type == "meta" else device.type, enabled=False)


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Switch off autocast and TF32, whose 10-bit mantissa would swamp small eigenvalues."""
    with no_autocast(device):
        if torch.compiler.is_compiling():
            yield
        else:
            with _SWITCHES.held(device):
                yield


class _Switches:
    """Torch's precision switches. All threads share them, so the last to leave restores them."""

    def __init__(self) -> None:
        self._lock, self._holders, self._undo = threading.Lock(), 0, ExitStack()

    @contextmanager
    def held(self, device: torch.device) -> Iterator[None]:
        with self._lock:
            self._raise_precision(device)
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._undo.close()

    def _raise_precision(self, device: torch.device) -> None:
        backends: Any = torch.backends
        convolution = backends.cudnn.conv if device.type == "cuda" else backends.mkldnn.conv
        switches = (backends.cuda.matmul, backends.mkldnn.matmul, convolution)
        if all(switch.fp32_precision in ("ieee", "none") for switch in switches):
            return
        for switch in switches:
            self._undo.callback(_restore, switch, switch.fp32_precision)
        # An older switch must agree with these. Reading it raises if the caller set only these.
        with suppress(RuntimeError):
            older = torch.get_float32_matmul_precision()
            self._undo.callback(torch.set_float32_matmul_precision, older)
            torch.set_float32_matmul_precision("highest")
        for switch in switches:
            switch.fp32_precision = "ieee"


def _restore(switch: Any, value: str) -> None:
    """A switch at "none" reads as its parent does, and must go on following it."""
    switch.fp32_precision = "none"
    if switch.fp32_precision != value:
        switch.fp32_precision = value


_SWITCHES = _Switches()
_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


def inner(a: Tensor, b: Tensor) -> Tensor:
    """All inner products of the rows of a (N, D) with the rows of b (M, D): (N, M).

    On a CPU with AVX-512, large float32 products run as a 1 x 1 convolution. That reaches oneDNN,
    which uses those instructions on every make of processor; the BLAS behind `@` does not.
    """
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return a @ b.T
    large = _AVX512 and min(*a.shape, len(b)) >= 64 and a.numel() * len(b) >= 1 << 27
    if large and a.device.type == "cpu" and a.dtype == b.dtype == torch.float32:
        pixels = a.contiguous()[None, None].permute(0, 3, 1, 2)
        return F.conv2d(pixels, b.contiguous()[:, :, None, None]).permute(0, 2, 3, 1)[0, 0]
    return a @ b.T
