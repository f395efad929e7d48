"""Data sets in, results out: what the commands do, from Python."""

from .results import Results
from .runs import compare, train
from .scoring import score

__all__ = ["Results", "compare", "score", "train"]
