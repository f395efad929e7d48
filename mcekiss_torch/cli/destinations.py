"""Finding out before the long work that its outputs could not be written."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..core.names import MODEL_FILE
from ..reid.entries import same_file


def check_destinations(paths: Iterable[Path], overwrite: bool, inputs: Sequence[str] = ()) -> None:
    """No output may be an input, the model in an input folder, or another output."""
    taken = [*inputs, *(os.path.join(path, MODEL_FILE) for path in inputs)]
    for path in paths:
        if any(same_file(str(path), other) for other in taken):
            raise ValueError(f"{path} is also this command's input or other output: name another")
        taken.append(str(path))
        if path.is_dir():
            raise IsADirectoryError(f"{path} is a folder")
        if path.exists() and not overwrite:
            raise FileExistsError(f"{path} exists: choose another place, or pass --overwrite")
        parent = next(folder for folder in path.absolute().parents if folder.exists())
        if not parent.is_dir() or not os.access(parent, os.W_OK):
            raise PermissionError(f"cannot write {path}: {parent} is not a writable folder")
