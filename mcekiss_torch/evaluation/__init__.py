"""Distances in, scores out."""

from ..core.embedding import Embedding
from .reranking import rerank
from .scores import Scores, evaluate, evaluate_features
from .thresholds import Calibration, Threshold, pair_threshold

__all__ = [
    "Calibration",
    "Embedding",
    "Scores",
    "Threshold",
    "evaluate",
    "evaluate_features",
    "pair_threshold",
    "rerank",
]
