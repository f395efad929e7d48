"""Recognising a folder's layout by its structure."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..core.labels import name_some
from .dataset import ReIDData
from .folders import Place, beside, find_images, image_folders
from .vocabulary import (
    CAMERA_FOLDER,
    LISTED_FILE,
    MARKET_DISTRACTOR,
    MARKET_NAME,
    MSMT_NAME,
    VIPER_CAMERAS,
    VIPER_NAME,
    names_nobody,
    role_of,
)

LAYOUTS = (
    "The layouts are a folder per identity, VIPeR's, names like Market-1501's (0002_c1...), "
    "train/, query/ and gallery/ of either kind, and MSMT17's lists. For anything else, write a "
    "CSV with the header 'path,id,camera,split' (camera and split are optional)"
)
#: One or two folders with so many subfolders each are sets of individuals, not individuals.
MANY_SUBFOLDERS = 10


class Record(NamedTuple):
    """An image's columns. One that is not known is blank."""

    id: str
    path: str
    camera: str = ""
    group: str = ""
    role: str = ""


class Listing(NamedTuple):
    layout: str
    records: list[Record]
    passed_over: list[str]


def read_folder(root: Path) -> ReIDData:
    """Images that the layout gives no identity have a blank id."""
    folders = image_folders(root)
    if len(folders) == 1 and _is_wrapper(root, folders[0]):
        data = read_folder(root / folders[0])
        data.passed_over += beside(root, folders)
        return data
    if splits := _splits(folders):
        found = _read_lists(root, splits) or _read_splits(root, splits)
    else:
        found = _read_part(root)
    if not found.records:
        held = f", only {name_some(found.passed_over, 5)}" * bool(found.passed_over)
        raise ValueError(f"{root} holds no images{held}")
    ids, paths, cameras, groups, roles = map(np.array, zip(*found.records, strict=True))
    return ReIDData(
        ids,
        paths,
        cameras,
        groups,
        roles,
        source=str(root),
        layout=found.layout,
        distractor_id=MARKET_DISTRACTOR if _has_distractors(root, found.records) else None,
        passed_over=found.passed_over,
        unlabelled=True,
    )


def in_one_camera_folder(paths: Iterable[str]) -> bool:
    folders = {os.path.dirname(path) for path in paths}
    return len(folders) == 1 and bool(CAMERA_FOLDER.fullmatch(os.path.basename(folders.pop())))


def _splits(folders: Sequence[str]) -> dict[str, str]:
    """If these are a split's folders, each part's: `query` wins over `multi-query`."""
    roles = {name: role for name in folders if (role := role_of(name))}
    chosen = {roles[name]: name for name in sorted(roles, key=len, reverse=True)}
    if len(chosen) < 2 or 2 * len(roles) < len(folders):
        return {}
    return dict(sorted(chosen.items(), key=lambda item: (item[0] != "train", item[0] != "query")))


def _is_wrapper(root: Path, name: str) -> bool:
    """Whether the only folder here is a data set, and not an individual."""
    inner = image_folders(root / name)
    if _splits(inner) or set(inner) == set(VIPER_CAMERAS):
        return True
    loose = any(len(place) == 1 for place in find_images(root)[0])
    return bool(inner) and names_nobody(name) and not CAMERA_FOLDER.fullmatch(name) and not loose


def _read_splits(root: Path, splits: Mapping[str, str]) -> Listing:
    records, passed_over, layouts = [], beside(root, [*splits.values()]), []
    for role, folder in splits.items():
        part = _read_part(root / folder)
        records += [record._replace(role=role) for record in part.records]
        passed_over += [f"{folder}/{name}" for name in part.passed_over]
        layouts.append(part.layout)
    return Listing(f"a folder per split; {layouts[0]}", records, passed_over)


def _read_lists(root: Path, splits: Mapping[str, str]) -> Listing | None:
    """Text files of `path id` lines, one per split. Each folder numbers its identities anew."""
    records, read = [], [*splits.values()]
    present = {folder: find_images(root / folder) for folder in read} if _lists(root) else {}
    unlisted = {(folder, *place) for folder, (images, _) in present.items() for place in images}
    for file, role in _lists(root).items():
        own = "train" if role in ("train", "val") else "test"
        folder = splits.get(role) or splits.get(own, "")
        for number, line in enumerate(file.read_text("utf-8-sig").splitlines(), 1):
            if not line.strip():
                continue
            match = LISTED_FILE.fullmatch(line.strip())
            if not match or not (path := root / folder / match[1]).is_file():
                raise ValueError(f"{file}, line {number}: expected a file in {folder}/ and its id")
            camera = named["camera"] if (named := MSMT_NAME.match(path.name)) else ""
            records.append(Record(f"{own}-{match[2]}", str(path), camera, role=role))
            unlisted.discard(path.relative_to(root).parts)
        read.append(file.name)
    passed_over = [f"{'/'.join(place)} (in no list)" for place in sorted(unlisted)]
    passed_over += [f"{folder}/{name}" for folder, (_, rest) in present.items() for name in rest]
    return Listing("lists of files", records, passed_over + beside(root, read)) if records else None


def _lists(root: Path) -> dict[Path, str]:
    return {file: role for file in sorted(root.glob("list_*.txt")) if (role := role_of(file.stem))}


def _read_part(root: Path) -> Listing:
    """A folder that has no split of its own."""
    places, passed_over = find_images(root)
    tops = {place[0] for place in places if len(place) > 1}
    paths = [os.path.join(root, *place) for place in places]
    names = [MARKET_NAME.match(place[-1]) for place in places]
    if tops and all(len(place) > 1 and CAMERA_FOLDER.fullmatch(place[0]) for place in places):
        if not all(names):
            return _read_cameras(places, paths)._replace(passed_over=passed_over)
        tops = set()
    if not tops and 2 * sum(map(bool, names)) > len(names):
        records = [
            Record(name["id"], path, name["camera"]) if name else Record("", path)
            for name, path in zip(names, paths, strict=True)
        ]
        return Listing("ids in the files' names", records, passed_over)
    _check_individuals(root, places, {name["id"] for name in names if name})
    cameras = [name["camera"] for name in names if name] if all(names) else [""] * len(names)
    ids = {top: "" if names_nobody(top) else top for top in tops}
    records = [
        Record(ids[place[0]] if place[1:] else "", path, camera, "/".join(place[1:-1]))
        for place, path, camera in zip(places, paths, cameras, strict=True)
    ]
    return Listing("a folder per identity" if tops else "no ids", records, passed_over)


def _read_cameras(places: Sequence[Place], paths: Sequence[str]) -> Listing:
    """A folder per camera: VIPeR, or else images without ids, with any tracks as subfolders."""
    sides = {
        camera: [m[1] for p in places if p[:-1] == (folder,) and (m := VIPER_NAME.match(p[-1]))]
        for folder, camera in VIPER_CAMERAS.items()
    }
    first, second = sides.values()
    if first == second and 2 * len(set(first)) == len(places):
        cameras = [camera for camera, ids in sides.items() for _ in ids]
        return Listing("VIPeR", list(map(Record, first + second, paths, cameras, strict=True)), [])
    records = [
        Record("", path, place[0], "/".join(place[:-1]) * (len(place) > 2))
        for place, path in zip(places, paths, strict=True)
    ]
    return Listing("a folder per camera, with no ids", records, [])


def _check_individuals(root: Path, places: Sequence[Place], ids_in_names: set[str]) -> None:
    """Refuse folders that hold many individuals each, such as the halves of a data set."""
    below: dict[str, set[str]] = {place[0]: set() for place in places if len(place) > 1}
    for top, *rest in places:
        if rest[1:]:
            below[top].add(rest[0])
    sets = [top for top, inner in below.items() if _splits(sorted(inner))]
    if below and (
        len(ids_in_names) > 2 * len(below) + 1
        or (len(below) <= 2 and min(map(len, below.values())) >= MANY_SUBFOLDERS)
    ):
        sets = sets or [*below]
    if sets:
        raise ValueError(
            f"in {root}, {name_some([f'{top}/' for top in sets])} cannot be one individual each, "
            f"but seem to be sets of their own: name one of them. {LAYOUTS}"
        )


def _has_distractors(root: Path, records: Sequence[Record]) -> bool:
    """Whether the id 0000 is Market-1501's, which only a gallery has, or somebody's number."""
    own = [record for record in records if record.id == MARKET_DISTRACTOR]
    if not own or any(record.role in ("train", "val", "query") for record in own):
        return False
    folder = Path(os.path.abspath(root))
    name = MARKET_NAME.match(os.path.basename(own[0].path))
    in_a_gallery = own[0].role or role_of(folder.name) in ("gallery", "test")
    beside_queries = any(record.role == "query" for record in records) or (
        in_a_gallery and any(role_of(path.name) == "query" for path in folder.parent.iterdir())
    )
    return bool(beside_queries or (name and name["sequence"]))
