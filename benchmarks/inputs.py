"""Seeded inputs, the same for both sides of a comparison."""

from pathlib import Path

import numpy as np

VIPER = Path(__file__).resolve().parents[2] / "shared" / "data" / "VIPeR"
MARKET, MSMT = (3368, 15913), (11659, 82161)


def clustered(rows: int, width: int = 512, identities: int = 750) -> tuple[np.ndarray, ...]:
    """Features, ids and cameras, about as hard to match as real embeddings."""
    random = np.random.default_rng(0)
    ids, cameras = random.integers(identities, size=rows), random.integers(6, size=rows)
    features = random.standard_normal((rows, width), dtype=np.float32)
    centers = random.standard_normal((identities, width), dtype=np.float32)
    for start in range(0, rows, 8192):
        features[start : start + 8192] += 0.45 * centers[ids[start : start + 8192]]
    features /= width**0.5
    return features, ids, cameras


def sides(size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """Queries, gallery, and the four label arguments of `evaluate`."""
    features, ids, cameras = clustered(sum(size), identities=max(2, sum(size) // 26))
    n = size[0]
    return features[:n], features[n:], [ids[:n], ids[n:], cameras[:n], cameras[n:]]


def squared_distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    result = a @ b.T
    result *= -2
    result += np.square(a).sum(1)[:, None]
    result += np.square(b).sum(1)
    return np.maximum(result, 0, out=result)
