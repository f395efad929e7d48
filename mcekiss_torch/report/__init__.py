"""Plots, pictures and the HTML page."""

from .outputs import save_results
from .page import render_page
from .plots import cmc_figure, distance_figure
from .strips import draw_strips

__all__ = ["cmc_figure", "distance_figure", "draw_strips", "render_page", "save_results"]
