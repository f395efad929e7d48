"""Finding out before the long work that its outputs could not be written."""

import os
from collections.abc import Iterable
from pathlib import Path


def check_destinations(paths: Iterable[Path], overwrite: bool) -> None:
    for path in paths:
        if path.is_dir():
            raise IsADirectoryError(f"{path} is a folder")
        if path.exists() and not overwrite:
            raise FileExistsError(f"{path} exists: choose another place, or pass --overwrite")
        parent = next(folder for folder in path.absolute().parents if folder.exists())
        if not parent.is_dir() or not os.access(parent, os.W_OK):
            raise PermissionError(f"cannot write {path}: {parent} is not a writable folder")
