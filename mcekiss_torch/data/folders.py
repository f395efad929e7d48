"""Finding the images below a folder."""

import os
from collections.abc import Iterator
from pathlib import Path

from .photos import is_image

#: A path below some folder, as its names.
Place = tuple[str, ...]


def find_images(folder: Path) -> tuple[list[Place], list[str]]:
    """The images below a folder, sorted, and the names of what else is there."""
    images, others = [], []
    for place, wanted in _walk(folder):
        if wanted:
            images.append(place)
        else:
            others.append("/".join(place))
    return images, others


def image_folders(folder: Path) -> list[str]:
    """The names of the subfolders that have an image below them."""
    inner = (path for path in folder.iterdir() if path.is_dir() and not _is_skipped(path))
    return sorted(path.name for path in inner if any(wanted for _, wanted in _walk(path)))


def beside(folder: Path, read: list[str]) -> list[str]:
    """The names of all else in a folder."""
    rest = (path for path in folder.iterdir() if path.name not in read)
    return sorted(path.name + "/" * path.is_dir() for path in rest)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def _walk(folder: Path) -> Iterator[tuple[Place, bool]]:
    """Every file and skipped folder, and whether it is an image."""
    seen = set()
    for parent, folders, files in os.walk(folder, onerror=_raise, followlinks=True):
        here = Path(parent)
        if here.resolve() in seen:
            raise ValueError(f"{here} is a link to a folder that was already read")
        seen.add(here.resolve())
        above = here.relative_to(folder).parts
        skipped = sorted(name for name in folders if _is_skipped(here / name))
        folders[:] = sorted(set(folders) - set(skipped))
        for name in sorted(files):
            yield (*above, name), is_image(name) and not is_hidden(name)
        for name in skipped:
            yield (*above, name), False


def _is_skipped(folder: Path) -> bool:
    """A run's own outputs hold a picture that is not of anybody."""
    return is_hidden(folder.name) or (folder / "results.json").exists()


def _raise(error: OSError) -> None:
    raise error
