"""Re-identification with MCE-KISS. Names are imported on first use, so `--help` needs no torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

_HOMES = {
    "core.parts": ["Part"],
    "core.progress": ["show_progress"],
    "data": [
        "IdentitySampler",
        "ReIDData",
        "VIPeRPairs",
        "demo_data",
        "load_data",
        "load_images",
        "make_splits",
    ],
    "descriptors": ["Network", "make_descriptor"],
    "evaluation": ["Scores", "evaluate", "evaluate_features", "pair_threshold", "rerank"],
    "experiments": ["compare", "score", "train"],
    "fitting": ["MCEKISS"],
    "metric": ["MCELoss"],
    "reid": ["Gallery", "ReIDModel", "extract"],
    "report": ["save_results"],
}
__all__ = sorted(name for names in _HOMES.values() for name in names)

if TYPE_CHECKING:
    from .core.parts import Part as Part
    from .core.progress import show_progress as show_progress
    from .data import IdentitySampler as IdentitySampler
    from .data import ReIDData as ReIDData
    from .data import VIPeRPairs as VIPeRPairs
    from .data import demo_data as demo_data
    from .data import load_data as load_data
    from .data import load_images as load_images
    from .data import make_splits as make_splits
    from .descriptors import Network as Network
    from .descriptors import make_descriptor as make_descriptor
    from .evaluation import Scores as Scores
    from .evaluation import evaluate as evaluate
    from .evaluation import evaluate_features as evaluate_features
    from .evaluation import pair_threshold as pair_threshold
    from .evaluation import rerank as rerank
    from .experiments.runs import compare as compare
    from .experiments.runs import train as train
    from .experiments.scoring import score as score
    from .fitting import MCEKISS as MCEKISS
    from .metric import MCELoss as MCELoss
    from .reid.extraction import extract as extract
    from .reid.gallery import Gallery as Gallery
    from .reid.model import ReIDModel as ReIDModel
    from .report import save_results as save_results


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(import_module(f".{home}", __name__), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
