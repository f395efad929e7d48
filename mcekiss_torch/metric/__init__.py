"""Features in, distances out.

In the paper's order: `statistics` gives Σ₁ and Σ₀, `spectra` holds their eigenvectors and
eigenvalues, `module` is the distance, `loss` the criterion, and `paper` Algorithm 1.
"""

from .frozen import FrozenMetric
from .loss import MCELoss
from .module import Mahalanobis
from .reduction import Reduction
from .settings import FitReport, Settings
from .spectra import Spectra

__all__ = ["FitReport", "FrozenMetric", "MCELoss", "Mahalanobis"]
__all__ += ["Reduction", "Settings", "Spectra"]
