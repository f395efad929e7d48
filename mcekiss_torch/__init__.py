"""Re-identification with MCE-KISS. Names are imported on first use, so `--help` needs no torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_HOMES = {
    "data": [
        "IdentitySampler",
        "ReIDData",
        "VIPeRPairs",
        "demo_data",
        "load_data",
        "load_images",
        "make_splits",
    ],
    "descriptors": ["make_descriptor"],
    "evaluation": ["Scores", "evaluate", "evaluate_features", "pair_threshold", "rerank"],
    "experiment": ["compare", "score", "train"],
    "extraction": ["extract"],
    "gallery": ["Gallery"],
    "metric": ["MCEKISS", "MCELoss"],
    "model": ["ReIDModel"],
    "parts": ["Part"],
    "progress": ["show_progress"],
    "report": ["save_results"],
}
__all__ = sorted(name for names in _HOMES.values() for name in names)

if TYPE_CHECKING:
    from .data import IdentitySampler as IdentitySampler
    from .data import ReIDData as ReIDData
    from .data import VIPeRPairs as VIPeRPairs
    from .data import demo_data as demo_data
    from .data import load_data as load_data
    from .data import load_images as load_images
    from .data import make_splits as make_splits
    from .descriptors import make_descriptor as make_descriptor
    from .evaluation import Scores as Scores
    from .evaluation import evaluate as evaluate
    from .evaluation import evaluate_features as evaluate_features
    from .evaluation import pair_threshold as pair_threshold
    from .evaluation import rerank as rerank
    from .experiment import compare as compare
    from .experiment import score as score
    from .experiment import train as train
    from .extraction import extract as extract
    from .gallery import Gallery as Gallery
    from .metric import MCEKISS as MCEKISS
    from .metric import MCELoss as MCELoss
    from .model import ReIDModel as ReIDModel
    from .parts import Part as Part
    from .progress import show_progress as show_progress
    from .report import save_results as save_results


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(import_module(f".{home}", __name__), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
