"""Search results as a table, JSON, a spreadsheet or a picture."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from ..core.pixels import Size
from ..data.boxes import is_there
from ..data.images import load_images
from ..evaluation.verdicts import VERDICTS
from ..experiments.results import Strip
from ..reid.answers import SearchResult
from .terminal import one_line

COLUMNS = ("query", "verdict", "id", "probability", "runner_up", "match")


def record(query: str, result: SearchResult) -> dict[str, Any]:
    return {
        "query": query,
        "verdict": result.verdict,
        "identity": result.identity,
        "new": result.is_new,
        "caveat": result.caveat,
        "candidates": [{"id": c.id, "probability": c.probability} for c in result.candidates],
        "matches": [asdict(match) for match in result],
    }


def table(query: str, result: SearchResult) -> str:
    width = max(2, *(len(match.id or "") for match in result))
    rows = [
        f"{i:4}  {m.distance:9.4f}  {m.id or '-':{width}}  {m.path}"
        for i, m in enumerate(result, 1)
    ]
    lines = [_headline(query, result), f"rank   distance  {'id':{width}}  path", *rows]
    return "\n".join(map(one_line, lines))


def spreadsheet(queries: Sequence[str], results: Sequence[SearchResult]) -> bytes:
    rows: list[Sequence[str]] = [COLUMNS]
    for query, result in zip(queries, results, strict=True):
        best, *others = result.candidates
        probability = "" if best.probability is None else f"{best.probability:.3f}"
        cells = query, result.verdict, best.id, probability, others[0].id if others else ""
        rows.append((*cells, best.match.path or ""))
    return csv_bytes(rows)


def csv_bytes(rows: Sequence[Sequence[str]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(map(_as_text, row) for row in rows)
    # Excel reads other letters than ASCII's as UTF-8 only after a byte order mark.
    content = text.getvalue()
    return content.encode("ascii" if content.isascii() else "utf-8-sig", "backslashreplace")


def strip(query: str, image: str, result: SearchResult, size: Size) -> Strip:
    """The named identity's images are framed green. One that has gone is drawn blank."""
    blank = torch.full((3, *size), 200, dtype=torch.uint8)
    shown = [m.path if m.path and is_there(m.path) else blank for m in result]
    captions = [f"{m.id or Path(m.path or '').name}\n{m.distance:.3f}" for m in result]
    named = [result.identity is not None and result.identity in (m.id, m.path) for m in result]
    pixels = load_images([image, *shown], size)
    return Strip(pixels, ["query", *captions], [x or None for x in named], _headline(query, result))


def _headline(query: str, result: SearchResult) -> str:
    best = result.candidates[0]
    chance = "" if best.probability is None else f", {best.probability:.0%}"
    name = f'"{best.id}"' if best.id.lower() in VERDICTS else best.id
    if result.verdict == "known":
        return f"{query}: {name} (known{chance})"
    return f"{query}: {result.verdict} (best guess {name}{chance})"


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return "'" + cell if re.match(r"\s*[=+\-@]|[\t\r]", cell) else cell
