"""Images in, features out."""

from .base import Descriptor
from .names import Features, make_descriptor
from .network import Network

__all__ = ["Descriptor", "Features", "Network", "make_descriptor"]
