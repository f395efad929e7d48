"""The search command."""

import json as jsonlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ..core.files import write_files
from ..core.labels import name_some
from ..data.boxes import file_of, is_there
from ..data.columns import Columns
from ..data.loading import is_listing, list_images, read_records
from ..data.photos import is_image
from ..evaluation.verdicts import VERDICTS
from ..reid.entries import same_file
from ..reid.gallery import Gallery
from ..reid.model import ReIDModel
from ..reid.storage import envelope_of
from . import answers
from .destinations import check_destinations
from .terminal import show, show_remarks

_PICTURES = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg"}
_OTHER_DATA = (".json", ".mat", ".npz", ".ods", ".parquet", ".txt", ".xls", ".xlsx", ".zip")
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
    columns: Columns | None = None,
    junk: Sequence[str] = (),
    frequent: Sequence[str] = (),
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
    files = [file for query in queries for file in images_in(query, columns)]
    listings = {p: read_records(p, columns, junk, frequent) for p in sources if is_listing(p)}
    for data in listings.values():
        show_remarks(data.source, data.remarks())
    names = [", ".join(queries)] if same_person and queries else files
    if picture and len(names) > MOST_PICTURED:
        raise ValueError(f"--picture draws at most {MOST_PICTURED} queries, got {len(names):,}")

    loaded = ReIDModel.load(model, device=device)
    if absent := [file for file in files if not is_there(file)]:
        raise FileNotFoundError(f"cannot read the query {name_some(absent)}: it does not exist")
    size = loaded.image_descriptor().size
    enrolled = Gallery(loaded) if saved is None else Gallery.load(saved, loaded)
    enrolled.cross_camera = cross_camera or enrolled.cross_camera
    for source in sources:
        enrolled.add(listings.get(source, source))
    if save_gallery:
        enrolled.save(save_gallery, overwrite=overwrite or extending)
        show(f"Saved {len(enrolled):,} images in {save_gallery}", aside=True)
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
        records = map(answers.record, names, results, strict=True)
        return print(jsonlib.dumps(list(records), indent=1))
    if csv:
        counts = Counter(result.verdict for result in results)
        show(f"Wrote {csv}: {', '.join(f'{counts[v]:,} {v}' for v in VERDICTS)}.")
    else:
        show("\n\n".join(map(answers.table, names, results, strict=True)))
    if results[0].caveat:
        show(f"\n{results[0].caveat}")


def images_in(query: str, columns: Columns | None) -> list[str]:
    if not is_listing(query):
        return [query]
    data = list_images(Path(query), columns)
    show_remarks(data.source, data.remarks())
    return [data.name(row) for row in range(len(data))]


def _sort_sources(paths: Sequence[Path]) -> tuple[Path | None, list[Path]]:
    """The saved gallery among the paths, if there is one, and the rest."""
    for path in paths:
        if not is_there(path):
            raise FileNotFoundError(f"the gallery {path} does not exist")
    saved = [path for path in paths if not is_listing(path) and not is_image(file_of(path))]
    for path in saved:
        if path.suffix.lower() in _OTHER_DATA and not envelope_of(path):
            raise ValueError(
                f"the gallery {path} is not a folder, a CSV, an image or a saved gallery"
            )
    if len(saved) > 1:
        raise ValueError("give at most one saved gallery; folders and CSVs can extend it")
    return saved[0] if saved else None, [path for path in paths if path not in saved]
