"""What `train`, `compare` and `score` share: their options, and how their results begin."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from ..core.devices import Device, pick_device
from ..core.files import PathLike
from ..core.names import DEFAULT_FALSE_ACCEPT_RATE
from ..data.dataset import ReIDData
from ..data.loading import load_data
from ..data.splits import (
    Split,
    TrainIds,
)
from ..descriptors import Descriptor, Features
from ..descriptors.saved import networks_of
from ..evaluation.scores import AveragePrecision
from ..metric import Settings
from .results import Results

METRIC_OPTIONS = ("form", "pca", "rank", "xi", "steps", "lr", "negatives", "dims")


@dataclass(frozen=True)
class Plan:
    """The options of `train`, `compare` and `score`, named as on the command line.

    `say` receives what was found and decided, before the long work.
    """

    features: Features | None = None
    size: Sequence[int] | None = None
    trials: int | None = None
    train_ids: TrainIds = None
    splits: PathLike | None = None
    gallery: str | None = None
    rerank: bool = False
    ap: AveragePrecision = "plain"
    false_accept_rate: float | None = DEFAULT_FALSE_ACCEPT_RATE
    seed: int = 0
    device: Device = None
    distributed: bool = False
    form: str = "auto"
    pca: int | None = None
    rank: int | None = None
    xi: float | None = None
    steps: int | None = None
    lr: float | None = None
    negatives: int | str | None = None
    dims: int | None = None
    unlabelled: bool = False
    say: Callable[[str], object] = len

    def metric_options(self, own: Mapping[str, Any]) -> dict[str, Any]:
        shared = {name: getattr(self, name) for name in (*METRIC_OPTIONS, "seed")}
        return asdict(Settings(**{**shared, **own}))


def as_data(data: ReIDData | PathLike, unlabelled: bool = False) -> ReIDData:
    return data if isinstance(data, ReIDData) else load_data(data, unlabelled=unlabelled)


def start_results(
    data: ReIDData,
    plan: Plan,
    descriptor: Descriptor | None,
    splits: Sequence[Split],
    notes: list[str],
) -> Results:
    """Announce the split, and open the results."""
    if descriptor is not None:
        notes = [*notes, *(network.summary() for network in networks_of(descriptor))]
    notes = [*notes, *[f"Split: {splits[0].summary(data)}."] * (len(splits[0].query) > 0)]
    plan.say("\n".join(notes))
    settings = {
        name: value for name, value in vars(plan).items() if name not in ("say", "distributed")
    }
    settings |= {
        "data": data.source,
        "features": descriptor and descriptor.name,
        "size": descriptor and list(descriptor.size),
        "trials": len(splits),
        "splits": plan.splits and str(plan.splits),
        "device": str(pick_device(plan.device)),
        "synthetic": data.source == "demo",
    }
    protocol = splits[0].protocol + "; re-ranked" * plan.rerank
    protocol += "; ids used for scoring only" * (plan.unlabelled and len(splits[0].query) > 0)
    if settings["synthetic"]:
        protocol = f"synthetic people; {protocol}"
    counts = data.counts() | splits[0].counts(data)
    return Results(settings, counts, protocol, [*data.summary().splitlines(), *notes])
