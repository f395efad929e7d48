"""Making a `Calibration` from searches whose answers are known."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.choice import Choices, fit_weights
from ..core.tensors import cat
from .shortlists import LENGTH, Shortlist, chance_leads, identity_distances, usual_softness
from .verdicts import LEAST_EVENTS, Calibration, Limits

#: `new` may go to one enrolled query in ten. Aiming lower leaves room for chance and for drift.
MISTAKEN_NEW = 0.04
#: The margin below is largest at so few false accepts.
FEWEST_EVENTS = 0.5
#: Strangers stay clear of enrolled queries if none comes as near as this share of those do.
CLEAR_SHARE = 0.9
#: Galleries with at least this share of the largest one show how the excess changes with size.
LARGE_SHARE = 0.8
#: The usual slope and intercept of the log-odds, their deviations, and the least slope.
USUAL_ODDS, ODDS_DEVIATIONS, LEAST_SLOPE = (1.5, -2.0), (0.7, 1.5), 0.1
#: Few pairs of people seldom hold the lookalikes, so a gate aims lower by so many of them.
GATE_CAUTION = 6
GATE_RATES = (1e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.2, 0.5)
MIXED = 0.5
#: A longer lead says no more about the odds.
LONGEST_LEAD = 10


class Belief(NamedTuple):
    """A few lookalikes decide an excess, so it leans to this one, worth so many false accepts."""

    excess: float
    events: float
    #: It also grows by this over the false accepts that it rests on, to err on the safe side.
    margin: float
    #: Few pairs of people understate the crowd's deviation. It grows by this over their number.
    widening: float
    #: Galleries of so many sizes are drawn from each rehearsal.
    size_count: int
    #: Whether the excess varies widely with the gallery's size, as it does for skewed distances.
    skewed: bool


#: Scores with offsets have much the same tail on any data. Plain distances do not.
WITH_OFFSETS = Belief(-0.3, 6, 0.4, 1.5, size_count=5, skewed=False)
WITHOUT_OFFSETS = Belief(0.7, 0.4, 0.0, 0.5, size_count=9, skewed=True)


class Rehearsal(NamedTuple):
    #: (Q, G), infinite where a pair does not count.
    distances: Tensor
    query_ids: Tensor
    gallery_ids: Tensor
    #: Whether the metric never saw the query's identity, so that it can play a stranger: (Q,).
    unseen: Tensor
    #: The gallery is of training images (1), of later ones (0) or of both kinds (`MIXED`).
    trained: float = MIXED


class _Searches(NamedTuple):
    """Rehearsals by identity, on the CPU. All but `others` are (Q,)."""

    #: To the query's own identity, infinite if that has no photo that counts.
    own: Tensor
    #: To the other identities in a random order, and then infinity: (Q, I).
    others: Tensor
    unseen: Tensor
    trained: Tensor
    #: How many independent searches each is worth.
    worth: Tensor

    @classmethod
    def of(cls, rehearsals: Sequence[Rehearsal], softness: float) -> _Searches:
        shares, widest = [], max(len(r.gallery_ids.unique()) for r in rehearsals)
        for distances, query_ids, gallery_ids, unseen, trained in rehearsals:
            names, identity = gallery_ids.unique(return_inverse=True)
            found = identity_distances(distances, identity, softness).cpu()
            mine, worth = query_ids[:, None] == names, search_worth(query_ids)
            own, others = (found.masked_fill(hidden, torch.inf) for hidden in (~mine, mine))
            others = F.pad(others, (0, widest - len(names)), value=torch.inf)
            shares.append(cls(own.amin(1), others, unseen, torch.full_like(worth, trained), worth))
        pooled = cat(shares)
        keys = torch.rand(pooled.others.shape, generator=torch.Generator().manual_seed(0))
        others = pooled.others.gather(1, (keys + pooled.others.isinf()).argsort(1))
        return pooled._replace(others=others).take(others[:, 0].isfinite())

    def take(self, rows: Tensor) -> _Searches:
        return _Searches(*(column[rows] for column in self))


def calibrate(
    rehearsals: Sequence[Rehearsal], impostors: Tensor, rate: float, strangers: float, offsets: bool
) -> Calibration:
    """Each query searches galleries of several sizes, with its own identity and without.

    `impostors` are δ of single pairs of unseen people, each in both orders.
    `strangers` is how many independent searches the unseen queries are worth. `offsets` says
    whether the distances have gallery offsets.
    """
    softness = usual_softness(rehearsals[0].distances)
    searches = _Searches.of(rehearsals, softness)
    absent, present = searches.take(searches.unseen), searches.take(searches.own.isfinite())
    counted = absent.others.isfinite()
    low, middle = np.quantile(absent.others[counted].numpy(), [0.16, 0.5]).tolist()
    crowd = [middle, middle - low or 1.0]
    belief, largest = WITH_OFFSETS if offsets else WITHOUT_OFFSETS, int(counted.sum(1).max())
    sizes = np.unique(np.geomspace(1, largest, belief.size_count).round()).astype(int).tolist()
    large = absent.take(counted.sum(1) >= LARGE_SHARE * largest)
    trend = cache(partial(_excess, large, crowd, rate)) if belief.skewed else lambda size: 0.0
    found = [_limits(absent, present, n, crowd, trend, rate, strangers, belief) for n in sizes]
    # Among a handful of identities nobody leads by much, even if each is unmistakable.
    nearest = float(absent.others.min())
    usual, most = np.quantile(present.own.numpy(), [0.5, CLEAR_SHARE]).tolist()
    near = (usual + nearest) / 2 if nearest > most else None
    limits, named = [own for own, _ in found], found[-1][1]
    people = [len(r.query_ids[r.unseen].unique()) for r in rehearsals if r.trained == MIXED]
    crowd[1] *= 1 + belief.widening / max(math.comb(sum(people), 2), 1)
    gates = _gates(impostors, sum(math.comb(count, 2) for count in people))
    table = crowd, sizes, limits, near, strangers, named, gates
    return Calibration(rate, softness, *table, skewed=belief.skewed)


def _gates(impostors: Tensor, couples: int) -> list[list[float]]:
    distances = impostors.cpu().numpy()
    return [
        [rate, float(np.quantile(distances, rate / (1 + GATE_CAUTION / (rate * couples))))]
        for rate in GATE_RATES
        if rate * len(distances) / 2 >= LEAST_EVENTS
    ]


def _excess(absent: _Searches, crowd: list[float], rate: float, size: int) -> float:
    """Of these searches alone, in galleries of this size."""
    found = Shortlist.of(absent.others[:, :size])
    over = found.leads(*crowd)[:, 0] - chance_leads(found.size, rate)
    return _exceeded(over, absent.worth, rate)


def _limits(
    absent: _Searches,
    present: _Searches,
    size: int,
    crowd: list[float],
    trend: Callable[[int], float],
    rate: float,
    count: float,
    belief: Belief,
) -> tuple[list[list[float]], float]:
    """`Limits` for later images and for training images, and the strangers that the latter name."""
    without = Shortlist.of(absent.others[:, :size])
    among = Shortlist.of(torch.cat([present.own[:, None], present.others[:, : size - 1]], 1))
    leads = torch.cat([found.leads(*crowd)[:, 0] for found in (without, among)])
    over = leads[: len(without.size)] - chance_leads(without.size, rate)
    # Held-out identities alone make small galleries, which must speak for larger ones too. A fall
    # is not passed on: among a handful of people it is mostly that of the training images.
    over += (trend(size) - over.new_tensor([trend(n) for n in without.size.tolist()])).relu()
    right = torch.cat([torch.zeros_like(absent.unseen), among.identities[:, 0] == 0])
    # One more search, a deviation past the farthest, stands for those that were not seen.
    best = torch.cat([among.distances[:, 0], among.distances[:, 0].amax(0, True) + crowd[1]])
    limits, events = [], rate * count
    for trained in (0, 1):
        strangers, enrolled = (
            own.worth
            * (1 - (own.trained - trained).abs())
            * (found.size / min(size, LENGTH)).clamp_max(1)
            for own, found in ((absent, without), (present, among))
        )
        excess = events * _exceeded(over, strangers, rate) + belief.events * belief.excess
        excess = excess / (events + belief.events) + belief.margin / max(events, FEWEST_EVENTS)
        too_far = _exceeded(best, F.pad(enrolled, (0, 1), value=1), MISTAKEN_NEW)
        even = torch.cat([strangers * enrolled.sum() / strangers.sum(), enrolled])
        limits.append(list(Limits(excess, too_far, *_odds(leads, right, even))))
    return limits, float(strangers @ (over > excess).double() / strangers.sum())


def _odds(leads: Tensor, right: Tensor, worth: Tensor) -> tuple[float, float]:
    """The slope and the intercept of a logistic regression."""
    leads = leads.clamp(-LONGEST_LEAD, LONGEST_LEAD)
    features = F.pad(torch.stack([leads, torch.ones_like(leads)])[:, :, None], (0, 1))
    answers, prior = torch.stack([right, ~right], 1), torch.tensor([USUAL_ODDS, ODDS_DEVIATIONS])
    choices = Choices(features, torch.ones_like(answers), answers, worth)
    slope, intercept = fit_weights([choices], *prior.double()).tolist()
    return max(slope, LEAST_SLOPE), intercept


def _exceeded(values: Tensor, weights: Tensor, rate: float) -> float:
    """The value that this share of the weight exceeds."""
    values, order = values[weights > 0].sort(descending=True)
    weights = weights[weights > 0][order]
    return float(np.interp(rate * float(weights.sum()), weights.cumsum(0) - weights / 2, values))


def independent_searches(query_ids: Tensor) -> float:
    return float(search_worth(query_ids).sum())


def search_worth(query_ids: Tensor) -> Tensor:
    """n searches by one identity are far from independent, and count as the root of n."""
    _, identity, counts = query_ids.unique(return_inverse=True, return_counts=True)
    return counts[identity].double().rsqrt()
