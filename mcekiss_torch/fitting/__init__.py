"""From labelled rows to a fitted metric. Read `estimator`, `methods` and `default`."""

from .estimator import MCEKISS

__all__ = ["MCEKISS"]
