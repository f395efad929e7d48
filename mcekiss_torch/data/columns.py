"""What the columns of a CSV of images mean."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ..core.labels import is_blank, is_junk, name_some
from .boxes import file_of, with_box
from .dataset import ReIDData
from .tables import Table, key_of, read_table
from .vocabulary import COLUMNS, CORNER_COLUMNS, SIZE_COLUMNS

#: The name of a file's column for each meaning that it does not spell as usual; "" for none.
Columns = Mapping[str, str]
_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False, "": False}
_FLAGGED_ROLES = {(True, True): "both", (True, False): "query", (False, True): "gallery"}


def read_csv(path: Path, columns: Columns, unlabelled: bool = False) -> ReIDData:
    """With `unlabelled`, the id column is optional."""
    sheet = _open(path, _names(columns), unlabelled)
    if absent := [name for meaning, name in columns.items() if name and meaning not in sheet.keys]:
        raise ValueError(f"{path} has no column {name_some(absent)}")
    ids = sheet.ids()
    return ReIDData(
        ids,
        np.array(sheet.images(columns)),
        sheet.cells("camera"),
        sheet.groups(ids, columns),
        sheet.roles(),
        source=str(path),
        layout=sheet.summary(),
        passed_over=[f"column {name!r}" for name in sheet.unread()],
        unlabelled=True,
    )


def read_paths(path: Path, columns: Columns) -> list[str]:
    """The images alone. `columns` may have been meant for another file."""
    names = {meaning: own and (*own, *COLUMNS[meaning]) for meaning, own in _names(columns).items()}
    return _open(path, names, unlabelled=True).images(columns)


def _names(columns: Columns) -> dict[str, Sequence[str]]:
    if unknown := [meaning for meaning in columns if meaning not in COLUMNS]:
        raise ValueError(f"no column can be {name_some(unknown)}: expected {', '.join(COLUMNS)}")
    return {**COLUMNS, **{meaning: (key_of(n),) if n else () for meaning, n in columns.items()}}


def _open(path: Path, names: Mapping[str, Sequence[str]], unlabelled: bool) -> _Sheet:
    table = read_table(path, [[names["path"], names["id"]]] + [[names["path"]]] * unlabelled)
    if table is None:
        start = path.read_text(encoding="utf-8-sig").strip().partition("\n")[0][:80]
        wanted = ["path"] if unlabelled else ["path", "id"]
        raise ValueError(
            f"{path} has no header row with {' and '.join(map(repr, wanted))}; it starts with "
            f"{start!r}. Name yours with --columns {','.join(f'{name}=NAME' for name in wanted)}"
        )
    if not table.rows:
        raise ValueError(f"{path} has a header but no rows")
    return _Sheet(path, table, names)


class _Sheet:
    """A table's cells by their meaning. It remembers which columns it has read, and as what."""

    def __init__(self, path: Path, table: Table, names: Mapping[str, Sequence[str]]) -> None:
        self.path, self.table = path, table
        present = {m: [key for key in own if key in table.keys] for m, own in names.items()}
        self.keys = {meaning: keys for meaning, keys in present.items() if keys}
        self._read: dict[str, str] = {}

    def cells(self, meaning: str) -> np.ndarray | None:
        return self._column(self.keys[meaning][0], meaning) if meaning in self.keys else None

    def summary(self) -> str:
        named = [f"{self._name(key)} as {m}" for key, m in self._read.items() if key != key_of(m)]
        return f"CSV, with {', '.join(named)}" if named else "CSV"

    def unread(self) -> list[str]:
        names = zip(self.table.header, self.table.keys, strict=True)
        return [name for name, key in names if name and key not in self._read]

    def ids(self) -> np.ndarray:
        if (ids := self.cells("id")) is None:
            return np.full(len(self.table.rows), "")
        first, *others = self.keys["id"]
        for other in others if len(set(ids)) == len(ids) else ():
            if len(set(self.table.column(other))) < len(ids):
                raise ValueError(
                    f"{self.path}: {self._name(first)!r} differs in every row, so the ids may be "
                    f"in {self._name(other)!r}. Say which with --columns id=NAME"
                )
        return ids

    def _files(self) -> list[str]:
        cells = self._column(self.keys["path"][0], "path").tolist()
        if "" in cells:
            raise self._error(cells.index(""), "the path is empty")
        listed = [Path(os.path.expanduser(cell.replace("\\", "/"))) for cell in cells]
        folder = self._folder(listed)
        files = [str(folder / file) for file in listed]
        lines = zip(self.table.lines, files, strict=True)
        if missing := [f"line {n}: {f}" for n, f in lines if not os.path.isfile(file_of(f))]:
            raise ValueError(
                f"{self.path} lists {len(missing)} file(s) that do not exist (relative paths start "
                f"at its folder): {name_some(missing)}"
            )
        return files

    def images(self, named: Columns) -> list[str]:
        """The path of each row's box, or else of its file."""
        sets = [s for s in (*CORNER_COLUMNS, *SIZE_COLUMNS) if set(s) <= set(self.table.keys)]
        keys = sets[0] if sets and "box" not in named else self.keys.get("box", [])[:1]
        boxes = zip(*(self._column(key, "box").tolist() for key in keys), strict=True)
        files = self._files()
        for row, cells in enumerate(boxes):
            try:
                if corners := _corners(cells, sized=keys not in CORNER_COLUMNS):
                    files[row] = with_box(files[row], corners)
            except ValueError as error:
                raise self._error(row, f"{error}. --columns box= takes whole images") from error
        return files

    def roles(self) -> np.ndarray | None:
        roles = self.cells("split")
        if not {"is_query", "is_gallery"} <= set(self.keys):
            return roles
        flags = [self._column(self.keys[m][0], m) for m in ("is_query", "is_gallery")]
        found = ["train"] * len(flags[0]) if roles is None else roles.tolist()
        for row, cells in enumerate(np.char.lower(np.stack(flags, 1)).tolist()):
            if not set(cells) <= set(_FLAGS):
                raise self._error(row, f"expected True or False as query and gallery, got {cells}")
            found[row] = _FLAGGED_ROLES.get((_FLAGS[cells[0]], _FLAGS[cells[1]]), found[row])
        return np.array(found)

    def groups(self, ids: np.ndarray, named: Columns) -> np.ndarray | None:
        """The groups, or else the days, unless those would leave most identities without a pair."""
        if "group" in self.keys or "date" not in self.keys or "group" in named:
            is_date = self.keys.get("group", [""])[0] in COLUMNS["date"]
            groups = self.cells("group")
            return _days(groups) if is_date and groups is not None else groups
        days = _days(np.array(self.table.column(self.keys["date"][0])))
        rows = ~is_junk(ids)
        photos = np.unique(ids[rows], return_counts=True)[1]
        visits = np.unique(np.unique(np.c_[ids, days][rows], axis=0)[:, 0], return_counts=True)[1]
        if "date" not in named and 2 * (visits > 1).sum() <= (photos > 1).sum():
            return None
        return _days(self._column(self.keys["date"][0], "group"))

    def _folder(self, listed: Sequence[Path]) -> Path:
        """The CSV's own, or the subfolder that holds the files, as train/ does for train.csv."""
        here = self.path.parent
        if any(os.path.isfile(file_of(here / file)) for file in listed):
            return here
        found = sorted(path for path in here.iterdir() if os.path.isfile(file_of(path / listed[0])))
        found = [path for path in found if path.name.startswith(self.path.stem)] or found
        if len(found) > 1:
            raise ValueError(
                f"{self.path}: {listed[0]} is in {name_some(found)}. Begin the paths with one"
            )
        return found[0] if found else here

    def _column(self, key: str, meaning: str) -> np.ndarray:
        if self.table.keys.count(key) > 1:
            raise ValueError(f"{self.path} has more than one column named {self._name(key)}")
        cells = self.table.column(key)
        for row in (row for row, cell in enumerate(cells) if "\n" in cell):
            raise self._error(row, f"the {meaning} runs over several lines: a quote is not closed")
        self._read[key] = meaning
        return np.array(cells)

    def _name(self, key: str) -> str:
        return self.table.header[self.table.keys.index(key)]

    def _error(self, row: int, cause: str) -> ValueError:
        return ValueError(f"{self.path}, line {self.table.lines[row]}: {cause}")


def _corners(cells: Sequence[str], sized: bool) -> list[float] | None:
    """From four cells, or one such as [4, 0, 32, 96]. None if they are blank."""
    words = cells if len(cells) > 1 else re.findall(r"[^\s,;()\[\]]+", cells[0])
    if all(map(is_blank, words)):
        return None
    try:
        x, y, right, bottom = numbers = [float(word) for word in words]
    except ValueError:
        numbers = [np.nan]
    if not np.isfinite(numbers).all() or max(numbers) <= 1:
        raise ValueError(f"expected a box as four numbers of pixels, got {', '.join(cells)}")
    return [x, y, x + right, y + bottom] if sized else numbers


def _days(dates: np.ndarray) -> np.ndarray:
    return np.array([re.split(r"[ T]+(?=\d\d?:)", date)[0] for date in dates.tolist()])
