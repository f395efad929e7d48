"""The folder of a run."""

import json
from pathlib import Path

from ..core.files import PathLike, write_files
from ..core.names import MODEL_FILE
from ..experiments.results import Results
from ..reid.model import ReIDModel
from .page import render_page
from .plots import cmc_figure, png_bytes


def save_results(
    folder: PathLike, results: Results, model: ReIDModel | None = None, *, overwrite: bool = False
) -> list[Path]:
    """Write results.json, report.html, any cmc.png and any model, all or none."""
    curves = png_bytes(cmc_figure(results)) if results.methods else b""
    contents = {} if model is None else {MODEL_FILE: model.to_bytes()}
    contents |= {
        "results.json": json.dumps(results.as_dict(), indent=1).encode(),
        "cmc.png": curves,
        "report.html": render_page(results, curves).encode(errors="replace"),
    }
    files = {Path(folder, name): content for name, content in contents.items() if content}
    write_files(files, overwrite=overwrite)
    if overwrite and not curves:  # An earlier run's would pass for this one's.
        Path(folder, "cmc.png").unlink(missing_ok=True)
    return list(files)
