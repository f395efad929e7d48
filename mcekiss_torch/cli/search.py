"""The search command."""

import json as jsonlib
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..core.files import write_files
from ..data.images import SUFFIXES, load_images
from ..data.layouts import list_gallery
from ..experiments.results import Strip
from ..reid.gallery import Gallery, SearchResult
from ..reid.model import ReIDModel
from .destinations import check_destinations

_PICTURES = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg"}


def search(
    model: str,
    gallery: Sequence[str],
    queries: Sequence[str] = (),
    k: int = 10,
    same_person: bool = False,
    cross_camera: bool | None = None,
    json: bool = False,
    picture: str | None = None,
    save_gallery: str | None = None,
    device: str | None = None,
    overwrite: bool = False,
) -> None:
    if not queries and (picture or not save_gallery):
        raise ValueError("give one or more query images, or --save-gallery to only enrol")
    if k < 1:
        raise ValueError(f"expected -k of 1 or more, got {k}")
    if picture and Path(picture).suffix.lower() not in _PICTURES:
        raise ValueError(f"expected --picture to end in .png or .jpg, got {picture}")
    saved, sources = _sort_sources([Path(path) for path in gallery])
    # Saving over the gallery that was loaded extends it, and loses nothing.
    extending = bool(saved and save_gallery and saved.resolve() == Path(save_gallery).resolve())
    check_destinations(
        [Path(p) for p in (picture, None if extending else save_gallery) if p], overwrite
    )

    loaded = ReIDModel.load(model, device=device)
    size = loaded.image_descriptor().size
    files = [listed[0] if (listed := list_gallery(Path(query))) else [query] for query in queries]
    pixels = load_images([file for group in files for file in group], size)
    names = [", ".join(queries)] if same_person and queries else queries
    groups = (
        [pixels]
        if same_person and queries
        else pixels.split([len(group) for group in files])
        if files
        else []
    )
    enrolled = Gallery(loaded) if saved is None else Gallery.load(saved, loaded)
    enrolled.cross_camera = cross_camera
    for source in sources:
        enrolled.add(source)
    if save_gallery:
        enrolled.save(save_gallery, overwrite=overwrite or extending)
        print(f"Saved {len(enrolled):,} images in {save_gallery}", file=sys.stderr)

    results = [enrolled.search(group, k) for group in groups]
    if json:
        print(
            jsonlib.dumps([_record(*pair) for pair in zip(names, results, strict=True)], indent=1)
        )
    elif results:
        print("\n\n".join(_table(*pair) for pair in zip(names, results, strict=True)))
        if results[0].caveat:
            print(f"\n{results[0].caveat}")
    if picture:
        from ..report.strips import draw_strips, encode

        strips = [_strip(*row) for row in zip(names, groups, results, strict=True)]
        content = encode(draw_strips(strips), _PICTURES[Path(picture).suffix.lower()])
        write_files({Path(picture): content}, overwrite=overwrite)


def _sort_sources(paths: Sequence[Path]) -> tuple[Path | None, list[Path]]:
    """The saved gallery among the paths, if there is one, and the rest."""
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(f"the gallery {path} does not exist")
    saved = [
        p for p in paths if p.is_file() and p.suffix.lower() not in (*SUFFIXES, ".csv", ".tsv")
    ]
    if len(saved) > 1:
        raise ValueError("give at most one saved gallery; folders and CSVs can extend it")
    return saved[0] if saved else None, [path for path in paths if path not in saved]


def _verdict(result: SearchResult) -> str:
    return "no threshold" if result.is_new is None else result.identity or "new"


def _record(query: str, result: SearchResult) -> dict[str, Any]:
    return {
        "query": query,
        "identity": result.identity,
        "new": result.is_new,
        "threshold": result.threshold and result.threshold.value,
        "caveat": result.caveat,
        "matches": [asdict(match) for match in result],
    }


def _table(query: str, result: SearchResult) -> str:
    limit = "" if result.threshold is None else f" (threshold {result.threshold.value:.4f})"
    width = max(2, *(len(match.id or "") for match in result))
    rows = [
        f"{i:4}  {m.distance:9.4f}  {m.id or '-':{width}}  {m.path}"
        for i, m in enumerate(result, 1)
    ]
    return "\n".join(
        [f"{query}: {_verdict(result)}{limit}", f"rank   distance  {'id':{width}}  path", *rows]
    )


def _strip(query: str, pixels: Any, result: SearchResult) -> Strip:
    """Matches within the threshold are framed green. An image that has moved is drawn blank."""
    shown = [m.path if m.path and Path(m.path).is_file() else pixels[0] * 0 + 200 for m in result]
    captions = [f"{m.id or Path(m.path or '').name}\n{m.distance:.3f}" for m in result]
    limit = -float("inf") if result.threshold is None else result.threshold.value
    return Strip(
        load_images([pixels[0], *shown], pixels.shape[2:]),
        ["query", *captions],
        [match.distance <= limit or None for match in result],
        f"{query}: {_verdict(result)}",
    )
