"""Recognising what `--data` points at."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ..core.files import PathLike
from ..core.labels import name_some
from .dataset import ReIDData
from .feature_files import read_mat, read_npz
from .images import SUFFIXES
from .tables import read_csv

LAYOUTS = (
    "The layouts are: VIPeR (cam_a/ and cam_b/ with ID_ANGLE.bmp); Market-1501 "
    "(bounding_box_train/, query/ and bounding_box_test/ with ID_cCAMERA...jpg); a folder per "
    "identity (ID/image, or ID/GROUP/image for bursts); an .npz of features. For anything else, "
    "write a CSV with the header 'path,id,camera,split' and rows such as "
    "'images/a.jpg,anna,door,train' (camera and split are optional)"
)
_MARKET = {"bounding_box_train": "train", "query": "query", "bounding_box_test": "gallery"}
_VIPER = {"cam_a": "a", "cam_b": "b"}
_CAMERA = r"cam(era)?[ _-]?\d+|cam(era)?[ _-][a-z]|cam[ab]"
# Folders named like this are splits or cameras: reading them as identities would be wrong.
_NOT_AN_IDENTITY = re.compile(
    r"((image|bounding)_?(box_)?)?(train(ing)?|test(ing)?|val(id(ation)?)?|query|gallery|probe)"
    rf"([ _-]?(all|set|images))?|{_CAMERA}|images|gt_bbox",
    re.IGNORECASE,
)


def load_data(path: PathLike, *, unlabelled: bool = False) -> ReIDData:
    """Read a data set folder, a folder per identity, a CSV, an .npz or a .mat, but no image.

    With `unlabelled`, a flat folder or a CSV without ids will do.
    """
    path = Path(path).expanduser()
    if path.is_dir():
        return _read_folder(path, unlabelled)
    if unlabelled and path.suffix.lower() in (".csv", ".tsv") and path.exists():
        return read_csv(path, unlabelled=True)
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    readers = {".csv": read_csv, ".tsv": read_csv, ".npz": read_npz, ".mat": read_mat}
    if path.suffix.lower() not in readers:
        raise ValueError(f"{path} is not a folder, .csv, .tsv, .npz or .mat. {LAYOUTS}")
    return readers[path.suffix.lower()](path)


def list_gallery(path: Path, unlabelled: bool = False) -> tuple[list[str], list[str]] | None:
    """The images and ids in a folder or a CSV; None for any other path. A blank id names nobody.

    An image's id is the subfolder that holds it, unless that is named like a split or a camera.
    With `unlabelled`, a CSV needs no ids.
    """
    if path.suffix.lower() in (".csv", ".tsv") and not path.is_dir():
        data = read_csv(path, unlabelled)
        assert data.paths is not None
        return data.paths.tolist(), data.ids.tolist()
    if not path.is_dir():
        return None
    images, _ = find_images(path)
    if not images:
        raise ValueError(f"{path} holds no images ({', '.join(sorted(SUFFIXES))})")
    tops = [image.relative_to(path).parts[:-1] for image in images]
    ids = [top[0] if top and not _NOT_AN_IDENTITY.fullmatch(top[0]) else "" for top in tops]
    return [str(image) for image in images], ids


def in_one_camera_folder(paths: Iterable[str]) -> bool:
    folders = {os.path.dirname(path) for path in paths}
    return len(folders) == 1 and bool(
        re.fullmatch(_CAMERA, os.path.basename(folders.pop()).lower())
    )


def find_images(folder: Path) -> tuple[list[Path], list[str]]:
    """The images below a folder, sorted, and the names of what else is there."""
    images, others, seen = [], [], set()
    for parent, folders, files in os.walk(folder, onerror=_raise, followlinks=True):
        here = Path(parent)
        if here.resolve() in seen:
            raise ValueError(f"{here} is a link to a folder that was already read")
        seen.add(here.resolve())
        # A run's own outputs hold a picture that is not of anybody.
        skipped = [f for f in folders if _hidden(f) or (here / f / "results.json").exists()]
        folders[:] = sorted(set(folders) - set(skipped))
        for name in sorted(files):
            if not _hidden(name) and os.path.splitext(name)[1].lower() in SUFFIXES:
                images.append(here / name)
            else:
                skipped.append(name)
        others += [str((here / name).relative_to(folder)) for name in skipped]
    return images, others


def _raise(error: OSError) -> None:
    raise error


def _hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def _read_folder(root: Path, unlabelled: bool) -> ReIDData:
    folders = {p.name for p in root.iterdir() if p.is_dir() and not _hidden(p.name)}
    if set(_MARKET) <= folders:
        return _read_named(root, _MARKET, r"(-1|\d{4})_c(\d)s\d+_", "Market-1501")
    if set(_VIPER) <= folders and not any(find_images(root / f)[0] for f in folders - set(_VIPER)):
        return _read_named(root, _VIPER, r"(\d{3})_\d+\.", "VIPeR")
    if len(folders) == 1 and not any(p.suffix.lower() in SUFFIXES for p in root.iterdir()):
        (only,) = folders
        if only.lower().startswith(("viper", "market")):
            return _read_folder(root / only, unlabelled)
    if unlabelled and (data := _read_without_ids(root)):
        return data
    suspects = sorted(name for name in folders if _NOT_AN_IDENTITY.fullmatch(name))
    if suspects:
        raise ValueError(
            f"{root} has {name_some(suspects)}, which look like splits or cameras, but it is not a "
            f"known layout. {LAYOUTS}"
        )
    return _read_identity_folders(root)


def _read_without_ids(root: Path) -> ReIDData | None:
    """Images that mostly lie loose, or in a folder per camera with any tracks as its subfolders."""
    images, others = find_images(root)
    places = [path.relative_to(root).parts[:-1] for path in images]
    tops, cameras, groups = [place[0] for place in places if place], None, None
    if all(place and re.fullmatch(_CAMERA, place[0].lower()) for place in places):
        cameras = np.array(tops)
        groups = np.array(["/".join(place) * (len(place) > 1) for place in places])
    elif len(set(tops)) > 1 and 2 * len(tops) > len(images):
        return None
    if not images:
        return None
    ids, paths = np.full(len(images), ""), np.array(list(map(str, images)))
    return ReIDData(
        ids,
        paths,
        cameras,
        groups,
        source=str(root),
        layout="no ids",
        passed_over=others,
        unlabelled=True,
    )


def _read_named(root: Path, folders: dict[str, str], pattern: str, layout: str) -> ReIDData:
    """A layout whose file names hold the id. Its folders are cameras (VIPeR) or splits (Market)."""
    rows, passed_over = [], []
    for folder, label in folders.items():
        images, others = find_images(root / folder)
        passed_over += [f"{folder}/{name}" for name in others]
        found = [(path, re.match(pattern, path.name)) for path in images]
        wrong = [path.name for path, match in found if not match or path.parent.name != folder]
        if wrong or not images:
            problem = f"has other names: {name_some(wrong, 3)}" if wrong else "has no images"
            raise ValueError(f"{root} resembles {layout}, but {folder}/ {problem}. {LAYOUTS}")
        rows += [(str(path), label, *match.groups()) for path, match in found if match]
    paths, labels, ids, *cameras = np.array(rows).T
    if cameras:
        return ReIDData(
            ids,
            paths,
            cameras[0],
            roles=labels,
            source=str(root),
            layout=layout,
            distractor_id="0000",
            passed_over=passed_over,
        )
    first, second = (sorted(ids[labels == camera]) for camera in folders.values())
    if first != second or len(set(first)) < len(first):
        raise ValueError(
            f"{root} resembles {layout}, but not every id has one image per camera. {LAYOUTS}"
        )
    return ReIDData(ids, paths, labels, source=str(root), layout=layout, passed_over=passed_over)


def _read_identity_folders(root: Path) -> ReIDData:
    images, passed_over = find_images(root)
    placed = [(path, path.relative_to(root).parts) for path in images]
    passed_over += [
        f"{parts[0]} (in no identity's folder)" for _, parts in placed if len(parts) < 2
    ]
    rows = [(str(path), parts[0], "/".join(parts[1:-1])) for path, parts in placed if parts[1:]]
    if len({identity for _, identity, _ in rows}) < 2:
        raise ValueError(
            f"{root} does not hold folders of images for two identities; --unlabelled needs none. "
            + LAYOUTS
        )
    paths, ids, groups = np.array(rows).T
    return ReIDData(
        ids,
        paths,
        groups=groups,
        source=str(root),
        layout="a folder per identity",
        passed_over=passed_over,
    )
