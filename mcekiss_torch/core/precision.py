"""Keeping distances and statistics in float32 or better, whatever the caller has switched on."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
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
    with ExitStack() as stack:
        # Torch has two switches for this, and raises if they are left disagreeing.
        try:
            before = torch.get_float32_matmul_precision()
        except RuntimeError:
            backends: Any = torch.backends
            for matmul in (backends.cuda.matmul, backends.mkldnn.matmul):
                stack.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
                matmul.fp32_precision = "ieee"
        else:
            if before != "highest":
                stack.callback(torch.set_float32_matmul_precision, before)
                torch.set_float32_matmul_precision("highest")
        with no_autocast(device):
            yield


def inner(a: Tensor, b: Tensor) -> Tensor:
    """All inner products of the rows of a (N, D) with the rows of b (M, D): (N, M).

    Large float32 products on the CPU run as a 1 x 1 convolution. That reaches oneDNN, which uses
    the widest vector instructions on every make of processor; the BLAS behind `@` does not.
    """
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return a @ b.T
    large = min(*a.shape, len(b)) >= 64 and a.numel() * len(b) >= 1 << 27
    if large and a.device.type == "cpu" and a.dtype == b.dtype == torch.float32:
        pixels = a.contiguous()[None, None].permute(0, 3, 1, 2)
        return F.conv2d(pixels, b.contiguous()[:, :, None, None]).permute(0, 2, 3, 1)[0, 0]
    return a @ b.T
