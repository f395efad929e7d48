"""Images in, names out: models, galleries and their files."""

from .extraction import extract
from .gallery import Gallery
from .model import ReIDModel

__all__ = ["Gallery", "ReIDModel", "extract"]
