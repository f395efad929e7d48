"""Data sets in, results out: what the commands do, from Python."""

from .results import Results
from .runs import compare, score, train

__all__ = ["Results", "compare", "score", "train"]
