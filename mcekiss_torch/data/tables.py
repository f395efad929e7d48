"""A CSV of images, as spreadsheets save it."""

import csv
import io
import itertools
import re
import unicodedata
from pathlib import Path

import numpy as np

from ..core.labels import is_junk, name_some
from .dataset import ReIDData

COLUMNS = ("path", "id", "camera", "split", "group")


def read_csv(path: Path, unlabelled: bool = False) -> ReIDData:
    """Columns `path` and `id`, and optionally `camera`, `split` and `group`. Cells stay text.

    With `unlabelled`, `id` is optional too.
    """
    try:
        header, rows = _table(path.read_text(encoding="utf-8-sig"), path, unlabelled)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: save it as 'CSV UTF-8'") from error
    except csv.Error as error:
        raise ValueError(f"{path} is not a readable CSV: {error}") from error
    repeated = [name for name in COLUMNS if header.count(name) > 1]
    if repeated:
        raise ValueError(f"{path} has more than one column named {name_some(repeated)}")
    if not rows:
        raise ValueError(f"{path} has a header but no rows")
    used = max(header.index(name) for name in COLUMNS if name in header)
    for line, cells in rows:
        if any(cells[len(header) :]):
            raise ValueError(f"{path}, line {line}: more cells than the header has columns")
        if "id" in header and len(cells) <= header.index("id"):
            raise ValueError(f"{path}, line {line}: no id cell in {cells}")
        cells += [""] * (used + 1 - len(cells))
        if not cells[header.index("path")]:
            raise ValueError(f"{path}, line {line}: the path is empty")
    table = {n: np.array([c[header.index(n)] for _, c in rows]) for n in COLUMNS if n in header}
    for name in ("id", "camera"):
        if name in table:
            _check_spellings(table[name][~is_junk(table[name])], f"{path}: the {name}s")
    files = [path.parent / Path(cell.replace("\\", "/")).expanduser() for cell in table["path"]]
    missing = [f"line {row[0]}: {f}" for row, f in zip(rows, files, strict=True) if not f.is_file()]
    if missing:
        raise ValueError(
            f"{path} lists {len(missing)} file(s) that do not exist (relative paths start at its "
            f"folder): {name_some(missing)}"
        )
    return ReIDData(
        table.get("id", np.full(len(rows), "")),
        np.array([str(file) for file in files]),
        table.get("camera"),
        table.get("group"),
        table.get("split"),
        source=str(path),
        layout="CSV",
        passed_over=[f"column {name!r}" for name in header if name and name not in COLUMNS],
        unlabelled=unlabelled,
    )


def _check_spellings(labels: np.ndarray, what: str) -> None:
    """Anna and anna, or 12 and 12.0, may be one label or two."""
    first: dict[str, str] = {}
    for label in np.unique(labels).tolist():
        key = re.sub(r"\.0?$", "", unicodedata.normalize("NFKC", label).casefold())
        if first.setdefault(key, label) != label:
            raise ValueError(
                f"{what} {first[key]!r} and {label!r} differ only in spelling: make them equal, "
                "or clearly different"
            )


def _table(
    text: str, path: Path, unlabelled: bool
) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """The header and the numbered rows below it. The separator is the one that yields a header."""
    wanted = [{"path", "id"}, {"path"}] if unlabelled else [{"path", "id"}]
    for needed, delimiter in itertools.product(wanted, ",;\t|"):
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        for i, (_, cells) in enumerate(rows):
            header = [cell.lower() for cell in cells]
            if needed <= set(header):
                return header, [row for row in rows[i + 1 :] if any(row[1]) and row[1] != cells]
    first = text.strip().partition("\n")[0][:80]
    raise ValueError(
        f"{path} has no header row with the columns 'path' and 'id' (optionally 'camera', 'split' "
        f"and 'group'); it starts with {first!r}"
    )
