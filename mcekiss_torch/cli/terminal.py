"""Printing users' names and ids so that a terminal shows them, and does not obey them."""

import re
import sys
from collections.abc import Iterable

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def one_line(text: str) -> str:
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def show(text: str, *, aside: bool = False) -> None:
    """Print lines, or with `aside` print them where they do not mix with a command's answer."""
    lines = "\n".join(map(one_line, text.split("\n")))
    print(lines, file=sys.stderr if aside else sys.stdout, flush=True)


def show_remarks(source: str, remarks: Iterable[str]) -> None:
    for remark in remarks:
        show(f"{source}: {remark}", aside=True)
