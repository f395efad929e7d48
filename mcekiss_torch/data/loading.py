"""The one reader of what users point at: training data, a gallery or queries."""

import logging
import os
import re
import stat
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..core.files import PathLike
from ..core.labels import Labels, as_text, is_junk
from .columns import Columns, read_csv, read_paths
from .dataset import ReIDData
from .feature_files import read_mat, read_npz
from .folders import find_images
from .layouts import LAYOUTS, read_folder

TABLES, FEATURE_FILES = (".csv", ".tsv"), {".npz": read_npz, ".mat": read_mat}
#: An id may be a bin for strangers if it has so many images, and so many times the median number,
OUTLIER_IMAGES, OUTLIER_TIMES_MEDIAN = 15, 6
#: and either this share of all images or so many times the next id's number.
OUTLIER_SHARE, OUTLIER_TIMES_NEXT = 0.25, 10


def load_data(
    path: PathLike,
    *,
    unlabelled: bool = False,
    columns: Columns | None = None,
    junk: Labels = (),
    frequent: Labels = (),
) -> ReIDData:
    """Read a folder, a CSV, an .npz or a .mat, but no image. What it passes over is logged.

    unlabelled: a flat folder or a CSV without ids will do.
    columns: a CSV's own names for any of path, id, camera, split, group, date and box.
    junk: ids that name nobody. frequent: ids that are one individual each, despite many images.
    """
    path = Path(path).expanduser()
    data = read_records(path, columns, junk, frequent, unlabelled)
    named = np.unique(data.ids[data.people]).tolist()
    if path.is_dir() and unlabelled and (len(named) < 2 or 2 * data.junk.sum() >= len(data)):
        data = replace(data, ids=np.full(len(data), ""), layout="no ids")
    elif path.is_dir() and len(named) < 2 and not unlabelled:
        found = f"only {named[0]!r}" if named else "none; --unlabelled needs none"
        raise ValueError(f"{path} needs images of two identities, but has {found}. {LAYOUTS}")
    return reported(replace(data, unlabelled=unlabelled))


def read_records(
    path: Path,
    columns: Columns | None = None,
    junk: Labels = (),
    frequent: Labels = (),
    unlabelled: bool = False,
) -> ReIDData:
    """Checked records, of any number of identities. With `unlabelled`, a CSV needs no ids."""
    suffix = path.suffix.lower()
    if not os.path.lexists(path):
        raise FileNotFoundError(f"{path} does not exist")
    if stat.S_ISDIR(path.stat().st_mode):
        data = read_folder(path)
    elif suffix in TABLES:
        data = read_csv(path, columns or {}, unlabelled)
    elif suffix in FEATURE_FILES:
        data = FEATURE_FILES[suffix](path)
    else:
        raise ValueError(f"{path} is not a folder, .csv, .tsv, .npz or .mat. {LAYOUTS}")
    if (nobody := np.isin(data.ids, _names(junk))).any():
        data = replace(data, ids=np.where(nobody, "", data.ids), unlabelled=True)
    _check_spellings(data.ids[~is_junk(data.ids)], f"{path}: the ids")
    if data.cameras is not None:
        _check_spellings(data.cameras, f"{path}: the cameras")
    _check_one_id_each(data)
    _check_outliers(data, _names(frequent))
    return data


def is_listing(path: PathLike) -> bool:
    """Whether this stands for several images."""
    return os.path.isdir(path) or Path(path).suffix.lower() in TABLES


def list_images(path: Path, columns: Columns | None = None) -> ReIDData:
    """All the images of a folder or a CSV, as queries are: whoever they may show."""
    passed_over: list[str] = []
    if path.is_dir():
        places, passed_over = find_images(path)
        paths = [os.path.join(path, *place) for place in places]
    else:
        paths = read_paths(path, columns or {})
    if not paths:
        raise ValueError(f"{path} holds no images")
    ids = np.full(len(paths), "")
    return ReIDData(
        ids, np.array(paths), source=str(path), passed_over=passed_over, unlabelled=True
    )


def reported(data: ReIDData) -> ReIDData:
    if remarks := data.remarks():
        logging.getLogger("mcekiss_torch").warning("%s: %s", data.source, " ".join(remarks))
    return data


def _names(ids: Labels) -> Sequence[str]:
    return list(as_text([ids] if isinstance(ids, str | int) else list(ids)).tolist())


def _check_spellings(labels: np.ndarray, what: str) -> None:
    """Anna and anna, or 12 and 12.0, may be one label or two."""
    first: dict[str, str] = {}
    for label in np.unique(labels).tolist():
        key = re.sub(r"\.0?$", "", unicodedata.normalize("NFKC", label).casefold())
        if first.setdefault(key, label) != label:
            show = ascii if unicodedata.normalize("NFC", label) != label else repr
            raise ValueError(
                f"{what} {show(first[key])} and {show(label)} differ only in spelling: make them "
                "equal, or clearly different"
            )


def _check_one_id_each(data: ReIDData) -> None:
    """A feature file's paths are only captions, and may be those of whole frames."""
    if data.paths is None or data.features is not None:
        return
    first: dict[str, str] = {}
    for path, name in zip(data.paths.tolist(), np.where(data.junk, "", data.ids), strict=True):
        if (other := first.setdefault(os.path.abspath(path), name)) != name:
            raise ValueError(
                f"{data.source} gives {path} two ids, {str(other)!r} and {str(name)!r}: keep one, "
                "or give each its box"
            )


def _check_outliers(data: ReIDData, frequent: Sequence[str]) -> None:
    names, counts = np.unique(data.ids[data.people], return_counts=True)
    order = np.argsort(-counts)
    for i, following in zip(order, order[1:], strict=False):
        count, median = counts[i], np.median(counts)
        if count < max(OUTLIER_IMAGES, OUTLIER_TIMES_MEDIAN * median):
            return
        most = min(OUTLIER_SHARE * counts.sum(), OUTLIER_TIMES_NEXT * counts[following])
        if count >= most and (name := str(names[i])) not in frequent:
            raise ValueError(
                f"{data.source}: the id {name!r} has {count:,} of {counts.sum():,} images, where "
                f"the median is {median:g}. If it marks strangers, pass --junk {name}; if it is "
                f"one individual, --frequent {name}"
            )
