"""From distances to photos to a shortlist of identities, and how far each leads the others.

A lead is measured against the same search's other identities. So it means much the same at any
scale of distance and size of gallery, which a distance itself does not.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

#: An identity's photos are averaged with a soft minimum, this wide in a search's usual deviations.
SOFTNESS = 0.4
#: The identities in a shortlist, and how many after the best one it must lead.
LENGTH, RIVALS = 50, 2
#: Imagined identities at usual distances join every search, so that a tiny gallery has rivals.
STAND_INS = 12
#: Their middle and spread follow the real rivals', as if so many more were at the usual ones.
MIDDLE_INERTIA, SPREAD_INERTIA = 4, 6
SIMULATED_SEARCHES = 4096


def usual_softness(distances: Tensor) -> float:
    """The soft minimum's width for searches like these, (Q, G). Infinite ones do not count."""
    known = distances.where(distances.isfinite(), torch.nan)
    variance = (known - known.nanmean(1, keepdim=True)).square_().nanmean()
    return SOFTNESS * float(variance.sqrt().nan_to_num(0))


def identity_distances(distances: Tensor, identity: Tensor, softness: float) -> Tensor:
    """Distances to photos (Q, G) -> to the identities that `identity` (G,) numbers from zero.

    Photos at an infinite distance do not count. With a softness, more give no head start.
    """
    index = identity.to(distances.device).expand_as(distances)
    blank = distances.new_zeros((len(distances), int(identity.max()) + 1))
    nearest = (blank + torch.inf).scatter_reduce_(1, index, distances, "amin")
    if not softness:
        return nearest
    photos = blank.scatter_add(1, index, distances.isfinite().to(blank))
    shares = (nearest.gather(1, index) - distances).div_(softness).exp_().nan_to_num_(0)
    soft = nearest - softness * (blank.scatter_add(1, index, shares) / photos).log()
    return soft.where(photos > 0, torch.inf)


class Shortlist(NamedTuple):
    """Per search, on the CPU: the nearest identities, padded with infinite distances."""

    distances: Tensor  # (Q, LENGTH)
    identities: Tensor  # (Q, LENGTH)
    #: How many identities were searched: (Q,).
    size: Tensor

    @classmethod
    def of(cls, distances: Tensor) -> Shortlist:
        """From the distances to every identity."""
        padding = distances.new_full(
            (len(distances), max(LENGTH - distances.shape[1], 0)), torch.inf
        )
        nearest, index = torch.cat([distances, padding], 1).topk(LENGTH, largest=False)
        return cls(nearest.cpu().double(), index.cpu(), distances.isfinite().sum(1).cpu())

    def leads(self, middle: float, deviation: float) -> Tensor:
        """How far each identity is ahead of the best one's rivals: (Q, LENGTH).

        The unit is what the best of as many Gaussian distances would lead by, if they were spread
        like the rest of the list. `middle` and `deviation` place the stand-ins.
        """
        real, expected = self.distances[:, 1:], _normal_scores(self.size)[:, 1:]
        count = real.isfinite().sum(1)
        trust = (count - 1).relu() / ((count - 1).relu() + SPREAD_INERTIA)
        spread = (trust * _slope(real, expected) + (1 - trust) * deviation)[:, None]
        shift = (real - middle - spread * expected).nansum(1) / (count + MIDDLE_INERTIA)
        stand_ins = spread * _normal_scores(torch.tensor([STAND_INS]))[:, :STAND_INS]
        rest = torch.cat([real, middle + shift[:, None] + stand_ins], 1)
        rest, expected = rest.sort(1).values[:, : LENGTH - 1], _normal_scores(self.size + STAND_INS)
        gap = expected[:, 1 : 1 + RIVALS].mean(1) - expected[:, 0]
        unit = gap * _slope(rest, expected[:, 1:])
        ahead = rest[:, :RIVALS].mean(1, keepdim=True) - self.distances
        return ahead / unit[:, None].clamp_min(1e-30)


def chance_leads(size: Tensor, rate: float) -> Tensor:
    """The lead that the best of so many Gaussian distances exceeds at this rate: (Q,)."""
    logs = size.clamp_min(1).double().log2().numpy()
    powers = range(int(logs.min()), int(logs.max()) + 2)
    return torch.from_numpy(np.interp(logs, powers, [_simulated_lead(2**p, rate) for p in powers]))


@cache
def _simulated_lead(size: int, rate: float) -> float:
    generator, count = torch.Generator().manual_seed(0), min(size, LENGTH)
    gaps = torch.empty(SIMULATED_SEARCHES, count).exponential_(generator=generator).double()
    # The least of n uniform numbers, one after the other, without drawing them all.
    least = -torch.expm1(-(gaps / (size - torch.arange(count))).cumsum(1))
    found = Shortlist.of(torch.special.ndtri(least.clamp(1e-300, 1 - 1e-12)))
    found = found._replace(size=torch.full_like(found.size, size))
    return float(found.leads(0, 1)[:, 0].quantile(1 - rate))


def _slope(values: Tensor, scores: Tensor) -> Tensor:
    """Of each row's least-squares line through the entries that have a score; else zero."""
    centred = scores - scores.nanmean(1, keepdim=True)
    covariance = (centred * (values - values[:, :1])).nansum(1)
    return covariance / centred.square().nansum(1).clamp_min(1e-30)


def _normal_scores(size: Tensor) -> Tensor:
    """Blom's expected least values among so many Gaussian ones, NaN past the last: (Q, LENGTH)."""
    sizes, index = size.unique(return_inverse=True)
    ranks = torch.arange(1, LENGTH + 1, dtype=torch.float64)
    return torch.special.ndtri((ranks - 0.375) / (sizes[:, None] + 0.25))[index]
