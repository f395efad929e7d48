"""A threshold for one comparison."""

import numpy as np
from torch import Tensor

from ..core.labels import Labels
from .verdicts import check_rate


def pair_threshold(
    genuine: Labels, impostor: Labels, false_accept_rate: float
) -> tuple[float, float]:
    """For one comparison, not a search: a threshold, and the share of genuine pairs accepted.

    It is the largest genuine distance that accepts no more than that share of the impostor pairs.
    """
    same, different = (
        np.sort(np.asarray(x.detach().cpu().double() if isinstance(x, Tensor) else x, float), None)
        for x in (genuine, impostor)
    )
    if not same.size or not different.size or np.isnan(same).any() or np.isnan(different).any():
        raise ValueError("expected genuine and impostor distances, without NaN")
    if false_accept_rate != 0:
        check_rate(false_accept_rate)
    barrier = different[int(false_accept_rate * len(different))]
    accepted = same[same < barrier]
    value = accepted.max() if accepted.size else np.nextafter(barrier, -np.inf)
    return float(value), accepted.size / same.size
