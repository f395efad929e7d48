"""The group command."""

import os
from pathlib import Path

import numpy as np

from ..core.files import write_files
from ..data.layouts import list_gallery
from ..reid.model import ReIDModel
from .answers import csv_bytes
from .destinations import check_destinations


def group(
    model: str, photos: str, csv: str, device: str | None = None, overwrite: bool = False
) -> None:
    check_destinations([Path(csv)], overwrite, inputs=[model, photos])
    if (listed := list_gallery(Path(photos), unlabelled=True)) is None:
        raise FileNotFoundError(f"expected a folder or a CSV of images at {photos}")
    loaded = ReIDModel.load(model, device=device)
    numbers = loaded.group(listed[0]).numpy()
    sizes, folder = np.bincount(numbers), os.path.dirname(os.path.realpath(csv))
    rows = [
        (_relative(path, folder), f"group-{n + 1:0{len(str(len(sizes)))}}")
        for path, n in zip(listed[0], numbers, strict=True)
    ]
    write_files(
        {Path(csv): csv_bytes([("path", "id"), *sorted(rows, key=lambda row: row[1])])},
        overwrite=overwrite,
    )
    print(
        f"Wrote {csv}: {len(rows):,} photos in {len(sizes):,} groups, {(sizes == 1).sum():,} of "
        "them alone. These are the model's guesses: look them over before you train on them."
    )


def _relative(path: str, folder: str) -> str:
    """From the CSV's folder. The leading ./ keeps a name such as =1.jpg from being a formula."""
    path = os.path.realpath(path)
    if os.path.splitdrive(path)[0] != os.path.splitdrive(folder)[0]:
        return path
    return "./" + Path(os.path.relpath(path, folder)).as_posix()
