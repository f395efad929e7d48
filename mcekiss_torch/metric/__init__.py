"""Features in, distances out."""

from .frozen import FrozenMetric
from .loss import MCELoss
from .module import MCEKISS
from .settings import FitReport

__all__ = ["MCEKISS", "FitReport", "FrozenMetric", "MCELoss"]
