"""Matplotlib figures, made without pyplot so that no backend or global state is involved."""

import io
import textwrap

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..experiments.results import Results, Trial

RIGHT, WRONG = "#1a7f4b", "#c8372d"


def cmc_figure(results: Results) -> Figure:
    """One cumulative match curve per method."""
    figure, axes = _figure("rank", "queries matched (%)")
    last = min(50, max(results.counts["gallery_images"], 2))
    for method in results.methods:
        curve = 100 * results.cmc(method)[:last]
        axes.plot(np.arange(1, last + 1), curve, label=f"{method} (rank-1 {curve[0]:.1f}%)")
    axes.set(xlim=(1, last), ylim=(0, 100.5), xticks=[1, *range(5, last + 1, 5)])
    axes.set_title(textwrap.fill(results.protocol, 75), fontsize=9, parse_math=False)
    axes.legend(loc="lower right", frameon=False)
    return figure


def distance_figure(trial: Trial) -> Figure:
    """Each query's distance to its nearest true match and to the nearest other person."""
    figure, axes = _figure("distance to the nearest gallery image", "queries")
    same, different = (
        x[x.isfinite()].numpy() for x in (trial.outcomes.genuine, trial.outcomes.impostor)
    )
    edges = np.histogram_bin_edges(
        np.r_[same, different], int(np.clip(len(same) ** 0.5 * 2, 10, 60))
    ).tolist()
    axes.hist(same, edges, color=RIGHT, alpha=0.6, label="same person")
    axes.hist(different, edges, color=WRONG, alpha=0.5, label="different person")
    axes.yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.legend(frameon=False)
    return figure


def png_bytes(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=120)
    return buffer.getvalue()


def _figure(xlabel: str, ylabel: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(6, 4))
    figure.subplots_adjust(left=0.11, right=0.97, bottom=0.12, top=0.89)
    axes = figure.add_subplot(xlabel=xlabel, ylabel=ylabel)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return figure, axes
