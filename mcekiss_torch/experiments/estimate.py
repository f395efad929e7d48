"""What a user can expect of a model, in plain words and with margins."""

from collections.abc import Mapping

import numpy as np

from ..data.dataset import ReIDData
from ..data.splits import Split
from ..evaluation.verdicts import Uncalibrated
from ..metric import Mahalanobis

#: A 95% interval is this many standard errors to each side.
ERRORS = 1.96
MISSES = ("wrong_name_rate", "unsure_rate", "mistaken_new_rate")


def describe(
    rates: Mapping[str, float] | None,
    metric: Mahalanobis,
    data: ReIDData,
    split: Split,
    refitted: bool,
) -> list[str]:
    """From a trial's `open_set`, for the metric that is saved, which may be `refitted` on all."""
    if metric.calibration is None:
        return [Uncalibrated().caveat(0)]
    if rates is None:
        return ["There are too few photos to estimate how often the model names people rightly."]
    power, untested = _left_out(data, split) if refitted else (1.0, 0)
    expected = {
        name: 1 - (1 - rates[name]) ** power for name in ("true_accept_rate", "best_guess_rate")
    }
    expected |= {
        name: rates[name] * (1 - rates["true_accept_rate"]) ** (power - 1) for name in MISSES
    }

    def share(name: str, count: str = "searches") -> str:
        """The margin covers the measured share too."""
        value = expected.get(name, rates[name])
        ends = [*_interval(value, rates[count]), *_interval(rates[name], rates[count])]
        return f"{100 * value:.0f} ({100 * min(ends):.0f} to {100 * max(ends):.0f})"

    wrong, unsure, new = map(share, MISSES)
    return [
        f"Of 100 new photos of known individuals, expect {share('true_accept_rate')} to be named "
        f"rightly, {wrong} named wrongly, {unsure} left unsure and {new} taken for new. "
        f"The best guess is right for {share('best_guess_rate')}.",
        f"Of 100 strangers' photos, expect {share('false_accept_rate', 'strangers')} to be named.",
        f"That is for a gallery of {rates['identities']:,.0f} individuals, with 95% margins. "
        + "It allows for the held-out photos, which the saved model also has. " * (power > 1)
        + f"The {untested:,} with one photo or group are untested, and harder. " * (untested > 0)
        + _scope(data),
    ]


def _scope(data: ReIDData) -> str:
    if data.views is not None:
        return "Each photo was matched from another camera."
    if data.groups is not None:
        return (
            "Each photo was matched from another group, so this holds for photos that differ as "
            "much as your groups do."
        )
    return (
        "Nothing shows that the held-out photos come from another camera or day, so this holds "
        "only for photos like these. Others can do far worse: mark cameras, or days as groups."
    )


def _left_out(data: ReIDData, split: Split) -> tuple[float, int]:
    """How many times as many chances to match a query has once its held-out photo is enrolled.

    Those with just two groups or photos show no such gain on Market-1501's training people. Also,
    how many identities have one, and so gave no query.
    """
    first = np.unique(data.units(), return_index=True)[1]
    named = first[data.people[first]]
    ids = data.ids[named]
    names, counts = np.unique(ids, return_counts=True)
    own = counts[np.searchsorted(names, data.ids[split.query])]
    return float(np.where(own > 2, own / (own - 1), 1).mean()), int((counts == 1).sum())


def _interval(share: float, count: float) -> tuple[float, float]:
    """Wilson's."""
    extra = ERRORS**2 / count
    middle = (share + extra / 2) / (1 + extra)
    half = (extra * share * (1 - share) + extra**2 / 4) ** 0.5 / (1 + extra)
    return max(middle - half, 0.0), min(middle + half, 1.0)
