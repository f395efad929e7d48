"""The search command."""

import json as jsonlib
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ..core.files import write_files
from ..core.labels import name_some
from ..data.images import SUFFIXES
from ..data.layouts import list_gallery
from ..evaluation.verdicts import VERDICTS
from ..reid.entries import same_file
from ..reid.gallery import Gallery
from ..reid.model import ReIDModel
from . import answers
from .destinations import check_destinations

_PICTURES = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg"}
#: A picture of more queries would be too tall to open.
MOST_PICTURED = 200


def search(
    model: str,
    gallery: Sequence[str],
    queries: Sequence[str] = (),
    k: int = 10,
    same_person: bool = False,
    cross_camera: bool = False,
    json: bool = False,
    csv: str | None = None,
    picture: str | None = None,
    save_gallery: str | None = None,
    device: str | None = None,
    overwrite: bool = False,
) -> None:
    if not queries and (picture or csv or not save_gallery):
        raise ValueError("give one or more query images, or --save-gallery to only enrol")
    if k < 1:
        raise ValueError(f"expected -k of 1 or more, got {k}")
    if picture and Path(picture).suffix.lower() not in _PICTURES:
        raise ValueError(f"expected --picture to end in .png or .jpg, got {picture}")
    saved, sources = _sort_sources([Path(path) for path in gallery])
    # Saving over the gallery that was loaded extends it, and loses nothing.
    extending = bool(saved and save_gallery and same_file(str(saved), save_gallery))
    outputs = [path for path in (picture, csv, None if extending else save_gallery) if path]
    check_destinations(map(Path, outputs), overwrite, [model, *gallery, *queries])
    files = [
        file for query in queries for file in (list_gallery(Path(query), True) or [[query]])[0]
    ]
    names = [", ".join(queries)] if same_person and queries else files
    if picture and len(names) > MOST_PICTURED:
        raise ValueError(f"--picture draws at most {MOST_PICTURED} queries, got {len(names):,}")

    loaded = ReIDModel.load(model, device=device)
    if absent := [file for file in files if not Path(file).exists()]:
        raise FileNotFoundError(f"cannot read the query {name_some(absent)}: it does not exist")
    size = loaded.image_descriptor().size
    enrolled = Gallery(loaded) if saved is None else Gallery.load(saved, loaded)
    enrolled.cross_camera = cross_camera or enrolled.cross_camera
    for source in sources:
        enrolled.add(source)
    if save_gallery:
        enrolled.save(save_gallery, overwrite=overwrite or extending)
        print(f"Saved {len(enrolled):,} images in {save_gallery}", file=sys.stderr)
    if not queries:
        return

    results = [enrolled.search(files, k)] if same_person else enrolled.search_each(files, k)
    contents = {Path(csv): answers.spreadsheet(names, results)} if csv else {}
    if picture:
        from ..report.strips import draw_strips, encode

        strips = [answers.strip(*row, size) for row in zip(names, files, results, strict=False)]
        contents[Path(picture)] = encode(
            draw_strips(strips), _PICTURES[Path(picture).suffix.lower()]
        )
    write_files(contents, overwrite=overwrite)
    if json:
        return print(jsonlib.dumps(list(map(answers.record, names, results)), indent=1))
    if csv:
        counts = Counter(result.verdict for result in results)
        print(f"Wrote {csv}: {', '.join(f'{counts[v]:,} {v}' for v in VERDICTS)}.")
    else:
        print("\n\n".join(map(answers.table, names, results)))
    if results[0].caveat:
        print(f"\n{results[0].caveat}")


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
