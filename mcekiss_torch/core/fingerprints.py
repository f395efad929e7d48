"""Telling whether two sets of tensors hold the same values."""

import hashlib
from collections.abc import Mapping

from torch import Tensor


def fingerprint(tensors: Mapping[str, Tensor]) -> str:
    """Names these values, on any device and in any floating-point type."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        values = tensors[name].detach()
        # Every value of a small tensor counts, and an even sample of a large one.
        sample = values.flatten()[:: 1 + values.numel() // (1 << 19) * 2]
        digest.update(f"{name}{tuple(values.shape)}".encode())
        digest.update(sample.float().cpu().numpy().tobytes())
    return digest.hexdigest()[:32]
