"""A CSV's header and rows, as spreadsheets save them."""

import csv
import io
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

DELIMITERS = ",;\t|"


class Table(NamedTuple):
    """`keys` are the header's names as `key_of` spells them. Each row has a cell for each."""

    header: list[str]
    keys: list[str]
    lines: list[int]
    rows: list[list[str]]

    def column(self, key: str) -> list[str]:
        index = self.keys.index(key)
        return [row[index] for row in self.rows]


def key_of(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def read_table(path: Path, wanted: Sequence[Sequence[Collection[str]]]) -> Table | None:
    """The header is the first row that has one key of each collection; `wanted` lists such tries.

    The separator is the one that yields a header. Cells stay text.
    """
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: save it as 'CSV UTF-8'") from error
    lines = io.StringIO(text).readlines()
    for needed in wanted:
        for delimiter in DELIMITERS:
            records = _records(lines, delimiter, path)
            for _, _, header in records:
                keys = [key_of(name) for name in header]
                if all(any(key in keys for key in names) for names in needed):
                    table = Table(header, keys, [], [])
                    return _filled(table, records, needed, lines, delimiter, path)
    return None


Records = Iterator[tuple[int, int, list[str]]]


def _records(lines: Sequence[str], delimiter: str, path: Path) -> Records:
    """Each record's first and last line, and its cells."""
    reader, first = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1
    try:
        for cells in reader:
            yield first, reader.line_num, [cell.strip() for cell in cells]
            first = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {first}: a quote may not be closed ({error})") from error


def _filled(
    table: Table,
    records: Records,
    needed: Sequence[Collection[str]],
    lines: Sequence[str],
    delimiter: str,
    path: Path,
) -> Table:
    width = len(table.header)
    least = 1 + max(min(table.keys.index(k) for k in names if k in table.keys) for names in needed)
    for first, last, cells in records:
        if not any(cells) or cells == table.header:
            continue
        if last > first and not _is_closed(lines[first - 1 : last], delimiter):
            raise ValueError(f"{path}, line {first}: a quote is not closed")
        if any(cells[width:]):
            raise ValueError(f"{path}, line {first}: more cells than the header has columns")
        if len(cells) < least:
            raise ValueError(f"{path}, line {first}: no {table.header[least - 1]} cell in {cells}")
        table.lines.append(first)
        table.rows.append(cells + [""] * (width - len(cells)))
    return table


def _is_closed(lines: Sequence[str], delimiter: str) -> bool:
    try:
        list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return False
    return True
