"""Files in, records and tensors out."""

from .dataset import ReIDData
from .demo import demo_data
from .feature_files import write_npz
from .images import load_images
from .loading import load_data
from .pairs import VIPeRPairs
from .sampler import IdentitySampler
from .splits import Split, make_splits, split_by_identity

__all__ = [
    "IdentitySampler",
    "ReIDData",
    "Split",
    "VIPeRPairs",
    "demo_data",
    "load_data",
    "load_images",
    "make_splits",
    "split_by_identity",
    "write_npz",
]
