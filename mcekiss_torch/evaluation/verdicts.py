"""Known, unsure or new, and how likely each candidate is."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from .shortlists import Shortlist, chance_leads

VERDICTS = ("known", "unsure", "new")
KNOWN, UNSURE, NEW = range(3)
#: A rate is supported if about this many held-out searches were false accepts at its threshold.
LEAST_EVENTS = 3
#: Times the log of how much larger a gallery is than any that was rehearsed, the log-odds fall and
#: the excess grows by these. Past the third factor in size, a search says that it extrapolates.
ODDS_DECLINE, EXCESS_GROWTH, REACH = 0.3, 0.06, 4
#: A skewed distance's excess is far below zero in small galleries, and grows by this share of that.
SKEW_FADING = 0.2
#: Without rivals a lead rests on the distances' scale, which drifts. So the excess also grows by
#: this over the square of the gallery's size.
LONELY_MARGIN = 0.3


class Judgement(NamedTuple):
    """Per search: an index into `VERDICTS` (Q,), and each listed identity's probability."""

    verdicts: Tensor
    probabilities: Tensor | None


class Judge(Protocol):
    @property
    def softness(self) -> float:
        """For `identity_distances`."""

    def judge(self, found: Shortlist) -> Judgement: ...

    def caveat(self, identities: int) -> str | None:
        """A sentence if the verdicts cannot be relied on in a gallery of this size."""


class Uncalibrated:
    """Unsure of everybody."""

    softness = 0.0

    def judge(self, found: Shortlist) -> Judgement:
        return Judgement(torch.full_like(found.size, UNSURE), None)

    def caveat(self, identities: int) -> str:
        return (
            "The model is not calibrated, so it names nobody. Either it had fewer than three "
            "identities with two photos, or its fit was not asked for a false-accept rate, or its "
            "parameters have moved since. Fit it again, or call `calibrate`."
        )


class Limits(NamedTuple):
    """For one size and kind of gallery; or, as tensors, for each search."""

    #: How much more a stranger leads by, at the rate, than the best of Gaussian distances.
    excess: Any
    #: The distance past which the nearest identity is too far to be the query's own.
    too_far: Any
    #: The log-odds that an identity is right are linear in its lead.
    slope: Any
    intercept: Any


@dataclass(frozen=True)
class Calibration:
    """What turns a search into a verdict, so that strangers are named at `rate` in any gallery."""

    rate: float
    softness: float
    #: The middle and the deviation of a stranger's distances to identities.
    crowd: Sequence[float]
    sizes: Sequence[int]
    #: For each of those numbers of identities, `Limits` for later images and for training images.
    limits: Sequence[Sequence[Sequence[float]]]
    #: A distance that names whatever the lead, if strangers stayed clear of it.
    near_enough: float | None
    #: How many independent searches by strangers it rests on, and the share of them it names.
    strangers: float
    strangers_named: float
    #: Rates, each with the δ below which that share of pairs of different people lie.
    gates: Sequence[Sequence[float]] = ()
    #: The share of training images in the gallery that is judged, or a half if that is not known.
    trained: float = 0.5
    #: Whether the identities were guessed. Those are the easy ones, so `new` would not be safe.
    guessed: bool = False
    #: Whether the distances have no gallery offsets, and so may be skewed.
    skewed: bool = False

    def for_gallery(self, trained: float) -> Calibration:
        return replace(self, trained=trained)

    def gate(self, rate: float, extrapolate: bool = False) -> float:
        """Outside the rates that were seen, it follows a Gaussian tail."""
        check_rate(rate)
        rates, distances = np.array(self.gates).reshape(-1, 2).T
        if len(rates) < 2 or (rate < rates[0] and not extrapolate):
            reach = f"rates from {rates[0]:g}" if len(rates) > 1 else "no rate"
            raise ValueError(f"the model's held-out pairs support a gate at {reach}, not {rate:g}")
        wanted, *known = map(NormalDist().inv_cdf, (rate, *rates))
        slope = (distances[-1] - distances[0]) / (known[-1] - known[0])
        outside = wanted - np.clip(wanted, known[0], known[-1])
        return float(np.interp(wanted, known, distances) + slope * outside)

    def caveat(self, identities: int) -> str | None:
        if self.guessed:
            return (
                "The model was fitted without labels, so its verdicts and probabilities are rough, "
                'and it never says "new". `calibrate` it on a few labelled individuals.'
            )
        if self.rate * self.strangers < LEAST_EVENTS:
            return (
                "The model was calibrated on too few photos to support the false-accept rate asked "
                "for, so its verdicts and probabilities are rough. Train on more identities."
            )
        if identities > REACH * self.sizes[-1]:
            return (
                f"The model was calibrated on galleries of up to {self.sizes[-1]:,} identities, so "
                "its verdicts are extrapolated for this one. Train on more identities."
            )
        return None

    def judge(self, found: Shortlist) -> Judgement:
        leads, logs = found.leads(*self.crowd), found.size.clamp_min(1).double().log()
        tables = np.array([1 - self.trained, self.trained]) @ np.array(self.limits)
        at = Limits(*(torch.from_numpy(np.interp(logs, np.log(self.sizes), t)) for t in tables.T))
        best, beyond = found.distances[:, 0], (logs - np.log(self.sizes[-1])).relu()
        growth = (-SKEW_FADING * self.skewed * at.excess).clamp_min(EXCESS_GROWTH)
        excess = at.excess + growth * beyond + LONELY_MARGIN * torch.exp(-2 * logs)
        known = leads[:, 0] > chance_leads(found.size, self.rate) + excess
        if self.near_enough is not None:
            known |= (best < self.near_enough) & (beyond <= np.log(REACH))
        far, intercept = (
            (best > at.too_far) & (not self.guessed),
            at.intercept - ODDS_DECLINE * beyond,
        )
        chances = (at.slope[:, None] * leads + intercept[:, None]).sigmoid()
        # The others share no more than the best one leaves.
        room = (1 - chances[:, :1]) / chances[:, 1:].sum(1, keepdim=True).clamp_min(1e-30)
        chances[:, 1:] *= room.clamp_max(1)
        return Judgement(torch.where(known, KNOWN, torch.where(far, NEW, UNSURE)), chances)


def check_rate(rate: float) -> None:
    if not 0 < rate < 1:
        raise ValueError(f"expected a false-accept rate between 0 and 1, such as 0.1, got {rate}")
