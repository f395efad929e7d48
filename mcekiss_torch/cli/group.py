"""The group command."""

import os
from pathlib import Path

import numpy as np

from ..core.files import write_files
from ..data.columns import Columns
from ..data.loading import is_listing
from ..reid.model import ReIDModel
from .answers import csv_bytes
from .destinations import check_destinations
from .search import images_in
from .terminal import show


def group(
    model: str,
    photos: str,
    csv: str,
    columns: Columns | None = None,
    device: str | None = None,
    overwrite: bool = False,
) -> None:
    check_destinations([Path(csv)], overwrite, inputs=[model, photos])
    if not is_listing(photos):
        raise FileNotFoundError(f"expected a folder or a CSV of images at {photos}")
    paths = images_in(photos, columns)
    loaded = ReIDModel.load(model, device=device)
    numbers = loaded.group(paths).numpy()
    sizes, folder = np.bincount(numbers), os.path.dirname(os.path.realpath(csv))
    rows = [
        (_relative(path, folder), f"group-{n + 1:0{len(str(len(sizes)))}}")
        for path, n in zip(paths, numbers, strict=True)
    ]
    write_files(
        {Path(csv): csv_bytes([("path", "id"), *sorted(rows, key=lambda row: row[1])])},
        overwrite=overwrite,
    )
    show(
        f"Wrote {csv}: {len(rows):,} photos in {len(sizes):,} groups, {(sizes == 1).sum():,} of "
        "them alone. These are the model's guesses: look them over before you train on them."
    )


def _relative(path: str, folder: str) -> str:
    """From the CSV's folder. The leading ./ keeps a name such as =1.jpg from being a formula."""
    path = os.path.realpath(path)
    if os.path.splitdrive(path)[0] != os.path.splitdrive(folder)[0]:
        return path
    return "./" + Path(os.path.relpath(path, folder)).as_posix()
