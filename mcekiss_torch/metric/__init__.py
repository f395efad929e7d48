"""Features in, distances out.

In the paper's order: `pairs` and `statistics` give Σ₁ and Σ₀, `spectra` holds their eigenvectors
and eigenvalues, `module` is the distance, `loss` the criterion, and `paper` Algorithm 1.
"""

from .frozen import FrozenMetric
from .loss import MCELoss
from .module import MCEKISS
from .pairs import PairLabels
from .reduction import Reduction
from .settings import FitReport, Settings
from .spectra import Spectra

__all__ = ["MCEKISS", "FitReport", "FrozenMetric", "MCELoss"]
__all__ += ["PairLabels", "Reduction", "Settings", "Spectra"]
