"""Distances in, scores out."""

from ..core.embedding import Embedding
from .reranking import rerank
from .scores import Scores, evaluate, evaluate_features
from .thresholds import pair_threshold
from .verdicts import Calibration

__all__ = [
    "Calibration",
    "Embedding",
    "Scores",
    "evaluate",
    "evaluate_features",
    "pair_threshold",
    "rerank",
]
